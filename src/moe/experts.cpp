#include "moe/experts.h"

#include "moe/ffn_weights.h"

namespace moiety {

LoadedShards LoadShards(const ExpertSource& source, std::span<const ExpertShard> shards,
                        const WeightLoader::Destination& destination) {
  // All shards are allocated before any is touched, so that huge pages can span neighbours.
  LoadedShards loaded;
  for (const ExpertShard& shard : shards) {
    WeightLoader counter(source.checkpoint, source.options);
    LoadExpert(counter, source.config, shard, source.slices);
    loaded[shard].memory = destination.device->Allocate(counter.bytes());
  }
  for (auto& [shard, held] : loaded) {
    WeightLoader loader(source.checkpoint, source.options, destination, held.memory.bytes);
    held.ffn = LoadExpert(loader, source.config, shard, source.slices);
    held.digests = loader.digests();
  }
  return loaded;
}

Experts::Experts(Device& device, const LoadedShards& shards, const std::vector<LayerRoutes>& routes,
                 int slices)
    : device_(device), layers_(routes.size()) {
  std::vector<std::vector<Ffn>> ffns(routes.size());
  std::vector<std::vector<std::int32_t>> local_index;
  local_index.reserve(routes.size());
  for (const LayerRoutes& layer : routes) local_index.emplace_back(layer.ranks.size() / layer.ways, -1);
  for (const auto& [shard, held] : shards) {
    local_index.at(shard.layer).at(shard.expert * slices + shard.slice) = Count(ffns[shard.layer]);
    ffns[shard.layer].push_back(held.ffn);
  }
  memory_ = device.LayOut([&](Arena& arena) {
    for (int i = 0; i < Count(layers_); ++i) {
      layers_[i] = {{arena.Take<std::int32_t>(Count(routes[i].ranks)), routes[i].ways},
                    arena.Take<std::int32_t>(Count(local_index[i])),
                    arena.Take<Ffn>(Count(ffns[i]))};
    }
  });
  for (int i = 0; i < Count(layers_); ++i) {
    device.Upload(routes[i].ranks.data(), layers_[i].routes.ranks);
    device.Upload(local_index[i].data(), layers_[i].local_index);
    device.Upload(ffns[i].data(), layers_[i].ffns);
  }
}

void Experts::Serve(int layer, Exchange& exchange, int micro_batch, const DenseRows& dense,
                    bool has_own_tokens) const {
  const auto timed = exchange.comm().timeline().Time(Activity::kExperts);
  const Layer& own = layers_[layer];
  const ExpertWork work = exchange.ReceiveTokens(micro_batch, own.local_index, Count(own.ffns));
  device_.GroupedFfn(work.inputs, work.groups.awaited, own.ffns, work.results,
                     has_own_tokens ? DenseRows() : dense);
  exchange.SendResults(micro_batch);
  // The shards with only local rows run while the results travel. A shard is in just one of the two groups,
  // so no weights are read twice.
  device_.GroupedFfn(work.inputs, work.groups.local, own.ffns, work.results,
                     has_own_tokens ? dense : DenseRows());
}

}  // namespace moiety
