#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "ep/communicator.h"
#include "ops/device.h"

namespace moiety {

// The most (token, slot, slice) triples that one rank can sort in an exchange.
inline constexpr std::int64_t kMaxAssignments = 3 << 19;

// The sizes and types of the largest exchange. All ranks must agree on them.
struct ExchangeShape {
  int owners = 1;      // The number of ranks that have tokens.
  int max_tokens = 0;  // Per owner.
  int hidden = 0;
  int top_k = 0;
  int experts = 0;
  int slices = 1;  // Per expert.
  DType token_type = DType::kBF16;
  DType result_type = DType::kBF16;

  int most_assignments() const { return max_tokens * top_k * slices; }
  // Returns the largest size of the results that one rank can have for another.
  std::int64_t section_bytes() const { return most_assignments() * RowBytes(result_type, hidden); }
  std::int64_t ChannelBytes(int ranks) const;
  // Returns the GPU memory that a rank's outboxes and inboxes take, if it cannot read `distant` of its peers
  // in place. Unlike host memory, GPU memory is not committed lazily.
  std::int64_t GpuBytes(int ranks, int distant) const;
};

// Returns the type of the dispatched rows for a value of `dispatch_dtype`. Throws if the value is unknown.
DType ParseDispatchType(const std::string& word, Precision precision);

// The rows that this rank's experts are to compute, and where the results go.
struct ExpertWork {
  std::span<const Tensor> inputs;
  ExpertGroups groups;
  Tensor results;
};

// The MoE layer's dispatch and combine: on device memory, and routed by a placement table. Every rank calls
// SendTokens, ReceiveTokens, SendResults and ReceiveResults in that order, also when it has no tokens or no
// experts. Each micro-batch goes through them on its own channels.
//
// A token's row is written once, however many experts it visits. Each (token, slot, slice) comes back as a
// row of its own, and the token's owner sums them in that order. Rows for a rank's own experts take the same
// path as the others, so the result has the same bits wherever the experts live.
class Exchange {
 public:
  // The owners come first in the communicator.
  Exchange(Device& device, const CommunicatorOptions& comm, const ExchangeShape& shape);

  Communicator& comm() { return comm_; }

  void SendTokens(int micro_batch, Tensor tokens, const Routing& routing, const ShardRoutes& routes);
  // `local_index` maps a shard to its place among the `local_shards` of this rank, or to -1.
  ExpertWork ReceiveTokens(int micro_batch, DeviceInts local_index, int local_shards);
  // Starts the combine. The ExpertWork's local groups, which no peer waits for, may be computed afterwards.
  void SendResults(int micro_batch);
  // out = weighted sum of each token's results + addend. `addend` may be empty or `out`.
  void ReceiveResults(int micro_batch, Tensor weights, Tensor addend, Tensor out);

  // Ends a series of exchanges, whose results hold only if the communicator's status is still good.
  ExchangeReport Finish();

 private:
  // One micro-batch's views of the messages, and its index arrays on the device.
  struct MicroBatchBuffers {
    std::vector<DispatchMessage> dispatches;  // By owner.
    std::vector<Tensor> dispatched_rows;      // By owner.
    std::vector<Tensor> results;              // By rank: the section of its results that is for this rank.
    Tensor own_results;                       // This rank's results, with a section for each owner.
    DeviceSpan<RowRef> places;
    int assignments = 0;  // An upper bound on the assignments of this rank's tokens.
    ExpertGroups groups;
  };

  bool owns_tokens() const { return comm_.index() < shape_.owners; }
  void DescribeTokens(const DispatchMessage& outbox, int peer, GatherList& gather_list);

  Device& device_;
  ExchangeShape shape_;
  Communicator comm_;
  std::array<MicroBatchBuffers, kMaxMicroBatches> buffers_;
  ExchangeContext context_;
  DeviceMemory memory_;
  std::vector<Assignment> assignments_;  // A host copy, for peers that need a gather list.
};

}  // namespace moiety
