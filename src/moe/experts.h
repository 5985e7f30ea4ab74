#pragma once

#include <map>
#include <span>
#include <vector>

#include "checkpoint/weight_loader.h"
#include "ep/exchange.h"
#include "moe/balance.h"
#include "moe/moe_config.h"

namespace moiety {

// An expert shard's weights on a device. Each has its own memory, so that it can be loaded and freed alone.
struct LoadedShard {
  Ffn ffn;
  DeviceMemory memory;
  WeightDigests digests;
};
using LoadedShards = std::map<ExpertShard, LoadedShard>;

// The checkpoint that expert shards are loaded from, and how to convert and slice them.
struct ExpertSource {
  Checkpoint& checkpoint;
  WeightOptions options;
  const MoeConfig& config;
  int slices;
};

LoadedShards LoadShards(const ExpertSource& source, std::span<const ExpertShard> shards,
                        const WeightLoader::Destination& destination);

// One rank's view of the routed experts: the routes to all shards, and the weights of its own. It is valid
// until an expert moves.
class Experts {
 public:
  // `routes` is by layer, and empty for a layer that is dense or of another stage. Routes name ranks by their
  // index in the exchange's communicator. The shards must outlive this object.
  Experts(Device& device, const LoadedShards& shards, const std::vector<LayerRoutes>& routes, int slices);

  bool InLayer(int layer) const { return !layers_[layer].local_index.empty(); }
  const ShardRoutes& routes(int layer) const { return layers_[layer].routes; }

  // Runs this rank's experts on the rows that all ranks have dispatched to it, and sends the results back.
  // `dense` runs along with some of them, which saves its own parallel loops: with those for this rank's own
  // tokens if it has any, else with those that other ranks await.
  void Serve(int layer, Exchange& exchange, int micro_batch, const DenseRows& dense = {},
             bool has_own_tokens = true) const;

 private:
  // One layer's tables in device memory.
  struct Layer {
    ShardRoutes routes;
    DeviceInts local_index;  // By shard: its index in `ffns`, or -1.
    DeviceSpan<Ffn> ffns;
  };

  Device& device_;
  std::vector<Layer> layers_;
  DeviceMemory memory_;
};

}  // namespace moiety
