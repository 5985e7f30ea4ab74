#pragma once

#include <cstdint>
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
  ConstBytes borrowed;                   // The caller's rows, if this rank reads its own from there.

  // What this rank received.
  std::vector<std::int32_t> tokens_from;  // [ranks]
  std::vector<std::int32_t> expert_rows;  // [local experts][ranks]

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
