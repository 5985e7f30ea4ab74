#pragma once

#include <map>
#include <span>
#include <vector>

#include "checkpoint/weight_loader.h"
#include "ep/exchange.h"
#include "moe/balance.h"
#include "moe/moe_config.h"

namespace moiety {

// Each shard has its own memory, so that it can come and go alone.
struct LoadedShard {
  Ffn ffn;
  DeviceMemory memory;
};
using LoadedShards = std::map<ExpertShard, LoadedShard>;

struct ExpertSource {
  Checkpoint& checkpoint;
  WeightOptions options;
  const MoeConfig& config;
  int slices;
};

LoadedShards LoadShards(const ExpertSource& source, std::span<const ExpertShard> shards,
                        const WeightLoader::Destination& destination);

// The routed experts, as one rank sees them for as long as no expert moves: where each is, and its own.
class Experts {
 public:
  // `routes` is by layer, and empty for one that is dense or of another stage. They name ranks by their place
  // in the exchange's communicator. The shards must outlive this.
  Experts(Device& device, const LoadedShards& shards, const std::vector<LayerRoutes>& routes, int slices);

  bool InLayer(int layer) const { return !layers_[layer].local_index.empty(); }
  const ShardRoutes& routes(int layer) const { return layers_[layer].routes; }

  // Computes what all ranks have sent to this one, and sends the results back.
  void Serve(int layer, Exchange& exchange, int micro_batch) const;

 private:
  struct Layer {
    ShardRoutes routes;
    DeviceInts local_index;
    DeviceSpan<Ffn> ffns;
  };

  Device& device_;
  std::vector<Layer> layers_;
  DeviceMemory memory_;
};

}  // namespace moiety
