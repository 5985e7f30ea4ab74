#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "ep/communicator.h"
#include "ops/device.h"

namespace moiety {

// The (token, slot, slice) triples that one rank can sort in an exchange.
inline constexpr std::int64_t kMaxAssignments = 3 << 19;

// The largest exchange. All ranks must agree on it.
struct ExchangeShape {
  int owners = 1;      // The ranks that have tokens.
  int max_tokens = 0;  // Of one of them.
  int hidden = 0;
  int top_k = 0;
  int experts = 0;
  int slices = 1;  // Of each expert.
  DType token_type = DType::kBF16;
  DType result_type = DType::kBF16;

  int most_assignments() const { return max_tokens * top_k * slices; }
  // Of the results that one rank can have for another.
  std::int64_t section_bytes() const { return most_assignments() * RowBytes(result_type, hidden); }
  std::int64_t ChannelBytes(int ranks) const;
  // What a rank's boxes take of a GPU, whose memory is not lazy, if it cannot read so many of its peers in
  // place.
  std::int64_t GpuBytes(int ranks, int distant) const;
};

// The type of the tokens' rows, from the public option's word. Throws if it is unknown.
DType ParseDispatchType(const std::string& word, Precision precision);

// The rows that this rank's experts are to compute, and where the results go.
struct ExpertWork {
  std::span<const Tensor> inputs;
  ExpertGroups groups;
  Tensor results;
};

// Dispatch and combine as the MoE layer needs them: on device memory, and by a placement table. Every rank
// makes the four calls in order, also when it has no tokens or no experts. Each micro-batch has its own turn.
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
  // The work's local groups may be computed afterwards.
  void SendResults(int micro_batch);
  // out = weighted sum of each token's results + addend. `addend` may be empty or `out`.
  void ReceiveResults(int micro_batch, Tensor weights, Tensor addend, Tensor out);

  // Ends a series of exchanges, whose results hold only if the communicator's status is still good.
  ExchangeReport Finish();

 private:
  struct MicroBatchBuffers {
    std::vector<DispatchMessage> dispatches;  // By owner.
    std::vector<Tensor> dispatched_rows;      // By owner.
    std::vector<Tensor> results;              // By rank: its section for this one.
    Tensor own_results;                       // All sections of this rank's.
    DeviceSpan<RowRef> places;
    int assignments = 0;  // The most that this rank's tokens have.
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
  std::vector<Assignment> assignments_;  // On the host, for peers that need a parcel.
};

}  // namespace moiety
