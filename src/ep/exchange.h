#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/arena.h"
#include "ops/device.h"
#include "transport/transport.h"

namespace moiety {

// How an exchange went. Losing a peer is an ordinary outcome, so it is returned and not thrown.
struct [[nodiscard]] Status {
  int lost_rank = -1;  // It fell silent, gave up on this rank, or sent a malformed message.

  bool ok() const { return lost_rank < 0; }
};

// The largest exchange. All ranks must agree on it.
struct ExchangeShape {
  int ranks = 1;
  int max_tokens = 0;  // Of one rank.
  int hidden = 0;
  int top_k = 0;
  int experts = 0;
  DType wire = DType::kBF16;

  // What the transport's channels must hold, if every token of every rank came to one.
  std::int64_t ChannelBytes() const;
  // The memory that a rank touches if it gets twice its even share of rows.
  std::int64_t TypicalBytes() const;
};

// The rows that this rank's experts are to compute, and where the results go.
struct ExpertWork {
  std::span<const Tensor> inputs;
  RowGroups groups;
  Tensor results;
};

// Dispatch and combine as the MoE layer needs them: on device memory, and by a placement table. Every rank
// makes the four calls in order, also when it has no tokens or no experts.
//
// A token's row is written once, however many experts it visits. Each (token, slot) comes back as a row of
// its own, and the token's owner sums them by slot. Rows for a rank's own experts take the same path as the
// others, so the result has the same bits wherever the experts live.
class Exchange {
 public:
  Exchange(Device& device, const ep::Group& group, std::uint32_t epoch, const ExchangeShape& shape,
           std::chrono::microseconds timeout);

  Status SendTokens(Tensor tokens, const Routing& routing, DeviceInts rank_of_expert);
  // `local_index` maps an expert to its place among this rank's, or to -1.
  Status ReceiveTokens(DeviceInts local_index, ExpertWork& work);
  Status SendResults();
  // out = weighted sum of each token's results + addend. `addend` may be empty or `out`.
  Status ReceiveResults(Tensor weights, Tensor addend, Tensor out);

  // Ends a series of exchanges. Their results hold only if this succeeds.
  Status Finish(int& experts_touched);

 private:
  Status status() const;
  void DescribeTokens(int peer, Parcel& parcel);
  void DescribeResults(int peer, Parcel& parcel);
  // The first index and the count that a message's offsets give the peer. Adds those offsets to the parcel.
  std::pair<int, int> RangeOf(DeviceInts offsets, int peer, Parcel& parcel);

  Device& device_;
  Transport transport_;
  std::vector<std::int32_t> active_;
  ep::Peers peers_;
  std::vector<Assignment> assignments_;  // On the host, for peers that need a parcel.

  // By rank. This rank's entries are its outboxes.
  std::vector<DispatchMessage> dispatches_;
  std::vector<Tensor> dispatched_rows_;
  std::vector<CombineMessage> replies_;

  DeviceSpan<RowRef> places_;
  RowGroups groups_;
  ExchangeContext context_;
};

}  // namespace moiety
