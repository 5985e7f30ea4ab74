#pragma once

#include <cstdint>
#include <vector>

#include "ep/library/channel.h"

namespace moiety::ep {

// Everything about one dispatch that its combines need. It refers to no message, so it outlives its channel.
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
  ConstBytes borrowed;                   // Its rows, if it reads its own from the caller.

  // What it received.
  std::vector<std::int32_t> tokens_from;  // [ranks]
  std::vector<std::int32_t> expert_rows;  // [local experts][ranks]

  int local_experts() const { return CeilDiv(shape.experts, ranks); }
  std::int64_t rows_per_expert() const { return std::int64_t{ranks} * shape.max_tokens; }
};

// Checks the caller's arguments, and fills in what the state says of them.
void PrepareDispatch(const Tokens& tokens, DispatchState& state);
void SendDispatch(const Tokens& tokens, const std::shared_ptr<DispatchState>& state, Channel& channel,
                  const Peers& peers);
// Without `received`, only counts.
void ReceiveDispatch(DispatchState& state, const Received* received, Channel& channel, const Peers& peers);

}  // namespace moiety::ep
