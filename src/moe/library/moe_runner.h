#pragma once

#include <array>
#include <memory>
#include <optional>

#include "ep/all_reduce.h"
#include "moe/experts.h"
#include "moe/moe_layer.h"
#include "moiety/moe.h"

namespace moiety::moe {

// One rank's share of a layer.
struct LayerWeights {
  MoeConfig config;
  int layer;
  DeviceMemory memory;
  MoeLayer moe;
  LoadedShards shards;
  Experts experts;
};

// A runner of batches through the layers of one shape, with up to two in flight. It owns the buffers and
// communicators that those layers share.
class MoeRunner {
 public:
  MoeRunner(Device& device, const RuntimeOptions& options, const ExchangeShape& shape, bool reduces);

  bool in_step() const { return !halfway_; }
  int max_tokens() const { return shape_.max_tokens; }
  // Whether ranks may bring different numbers of tokens.
  bool has_several_owners() const { return shape_.owners > 1; }

  // Routes and dispatches some rows of a batch that has been checked. Returns the index of an in-flight slot,
  // which is the caller's for as long as `handle` lives.
  int Begin(std::shared_ptr<const LayerWeights> weights, const Batch& batch, Range rows,
            std::weak_ptr<const void> handle);
  // Completes the batch in slot `index`. `out` may be empty, to drop the result.
  void Finish(int index, Tensor out);
  // Writes the routing that Begin would use for these rows into the caller's arrays. Needs no slot or peer.
  void RouteOnly(const MoeLayer& moe, const Batch& batch, Range rows, Tensor weights, std::int32_t* ids);

 private:
  // The working memory of one batch.
  struct Buffers {
    Tensor x;
    Tensor sum;
    DeviceInts token_ids;
    Routing given_routing;
    DeviceBytes scratch;
  };

  // A slot for a batch between Begin and Finish.
  struct InFlightBatch : Buffers {
    std::shared_ptr<const LayerWeights> weights;  // Null while the slot is free.
    std::weak_ptr<const void> handle;
    Routing routing;
    OwnedRows rows;
    Tensor addend;
    bool served = false;
    bool sums_ranks = false;
  };

  CommunicatorOptions CommunicatorOptionsFor(ep::Group group);
  void LayOut(Buffers& buffers, Arena& arena) const;
  // Returns a free slot, finishing an abandoned batch if it must. Throws if all slots are in use.
  int FreeIndex();
  // Copies the caller's integers into `room`. With a GPU, they are in its memory already.
  void Take(const std::int32_t* given, DeviceInts room);
  // Copies the rows into `buffers.x`, and returns their routing: given, simulated or the router's.
  Routing Route(const MoeLayer& moe, Buffers& buffers, const Batch& batch, Range rows);
  // Runs the router. Without one, gives every slot of a token the same weight.
  Routing RunRouter(const MoeLayer& moe, Buffers& buffers, const Batch& batch, Range rows);
  void AddLocalTerms(InFlightBatch& in_flight, Tensor x, const Batch& batch, Range rows);
  void Serve(int index);
  // Refuses to start if an earlier call has ended halfway, and marks this one as under way.
  void Enter();
  // Throws if a rank has been lost.
  void Leave();

  Device& device_;
  const RuntimeOptions& options_;
  ExchangeShape shape_;
  Timeline timeline_;
  Exchange exchange_;
  std::optional<AllReduce> all_reduce_;
  std::array<InFlightBatch, kMaxMicroBatches> in_flight_;
  Tensor equal_logits_;  // [max_tokens, top_k] zeros.
  DeviceMemory memory_;
  // The buffers of RouteOnly. Allocated at first use, since a GPU's memory is taken even if it is not
  // touched.
  Buffers routing_only_;
  DeviceMemory routing_only_memory_;
  bool halfway_ = false;
};

}  // namespace moiety::moe
