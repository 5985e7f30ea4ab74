#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <vector>

#include "base/arena.h"
#include "ops/device.h"
#include "transport/transport.h"

namespace moiety {

// The largest exchange. All ranks must agree on it.
struct ExchangeShape {
  int ranks = 1;
  int max_tokens = 0;  // Of one rank.
  int hidden = 0;
  int top_k = 0;
  int experts = 0;
  DType wire = DType::kBF16;

  // What the transport's channels must hold, if every token of every rank came to one.
  std::vector<std::int64_t> ChannelBytes() const;
  // The memory that a rank touches if it gets twice its even share of rows.
  std::int64_t TypicalBytes() const;
};

// The rows that this rank's experts are to compute, and where the results go.
struct ExpertWork {
  std::span<const Tensor> inputs;
  RowGroups groups;
  Tensor results;
};

// Dispatch and combine. Every rank makes the four calls in order, also when it has no tokens or no experts.
//
// A token's row is written once, however many experts it visits. Each (token, slot) comes back as a row of
// its own, and the token's owner sums them by slot. Rows for a rank's own experts take the same path as the
// others, so the result has the same bits wherever the experts live.
class Exchange {
 public:
  Exchange(Device& device, Transport& transport, const ExchangeShape& shape, Clock::duration timeout);

  Status SendTokens(Tensor tokens, const Routing& routing, DeviceInts rank_of_expert);
  // `local_index` maps an expert to its place among this rank's, or to -1.
  Status ReceiveTokens(DeviceInts local_index, ExpertWork& work);
  Status SendResults();
  // out = weighted sum of each token's results + addend. `addend` may be empty or `out`.
  Status ReceiveResults(Tensor weights, Tensor addend, Tensor out);

  // Ends a series of exchanges. Their results hold only if this succeeds.
  Status Finish(int& experts_touched);

 private:
  Deadline NextDeadline() const { return Clock::now() + timeout_; }

  Device& device_;
  Transport& transport_;
  Clock::duration timeout_;

  // By rank. This rank's entries are its outboxes.
  std::vector<DispatchMessage> dispatches_;
  std::vector<Tensor> dispatched_rows_;
  std::vector<CombineMessage> replies_;

  DeviceSpan<RowRef> places_;
  RowGroups groups_;
  ExchangeContext context_;
};

}  // namespace moiety
