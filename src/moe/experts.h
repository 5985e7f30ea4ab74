#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ep/exchange.h"
#include "moe/balance.h"
#include "moe/cached_ffns.h"

namespace moiety {

// One rank's view of the routed experts: the routes to all shards, and the weights of its own. It is valid
// until an expert moves.
class Experts {
 public:
  // `routes` is by layer, and empty for a layer that is dense or of another stage. Routes name ranks by their
  // index in the exchange's communicator. The shards must outlive this object. With a `cache`, they only
  // say what the rank owns, and their weights come from there.
  Experts(Device& device, const LoadedShards& shards, const std::vector<LayerRoutes>& routes, int slices,
          ExpertCache* cache = nullptr);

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
    std::vector<ExpertShard> shards;  // Those of `ffns`.
  };

  void Run(const Layer& layer, const ExpertWork& work, const RowGroups& groups, const DenseRows& dense) const;

  Device& device_;
  std::unique_ptr<CachedFfns> cached_;
  std::vector<Layer> layers_;
  DeviceMemory memory_;
};

}  // namespace moiety
