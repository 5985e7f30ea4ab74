#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ep/library/channel.h"

namespace moiety::ep {

// The state of one dispatch, with everything that its combines need. It refers to no message, so it stays
// valid when its channel is reused.
struct DispatchState {
  DispatchShape shape;
  int rank = 0;
  int ranks = 0;
  std::uint64_t connection = 0;  // Identifies the buffer, and changes with its members.
  std::uint64_t number = 0;
  bool finished = false;

  // What this rank sent.
  int tokens = 0;
  std::vector<std::int32_t> expert_ids;  // [tokens][top_k]
  std::vector<std::uint8_t> to_rank;     // [ranks][tokens]
  bool follows_experts = true;           // Whether `to_rank` was derived from `expert_ids`.
  ConstBytes borrowed;                   // The caller's rows, if this rank reads its own from there.

  // What this rank received.
  std::vector<std::int32_t> tokens_from;  // [ranks]
  std::vector<std::int32_t> expert_rows;  // [local experts][ranks]
  // [ranks]: the number of the dispatch that each peer's message was of. It differs from this rank's once one
  // of the two has made calls without the other.
  std::vector<std::optional<std::uint64_t>> numbers;
  std::vector<std::int32_t> slot_rows;  // For kExpanded: [received tokens][top_k], each slot's row or -1.

  int local_experts() const { return CeilDiv(shape.experts, ranks); }
  std::int64_t rows_per_expert() const { return std::int64_t{ranks} * shape.max_tokens; }
};

// Checks the caller's arguments, and records in `state` what this rank sends.
void PrepareDispatch(const Tokens& tokens, DispatchState& state);
void SendDispatch(const Tokens& tokens, const std::shared_ptr<DispatchState>& state, Channel& channel,
                  const Peers& peers);
// Unpacks the peers' rows into `received`. If `received` is null, only counts them.
void ReceiveDispatch(DispatchState& state, const Received* received, Channel& channel, const Peers& peers);

}  // namespace moiety::ep
