#include "moe/experts.h"

namespace moiety {

Experts::Experts(Device& device, const LoadedShards& shards, const std::vector<LayerRoutes>& routes,
                 int slices, ExpertCache* cache)
    : device_(device),
      cached_(cache == nullptr ? nullptr : std::make_unique<CachedFfns>(device, *cache)),
      layers_(routes.size()) {
  std::vector<std::vector<Ffn>> ffns(routes.size());
  std::vector<std::vector<std::int32_t>> local_index;
  local_index.reserve(routes.size());
  for (const LayerRoutes& layer : routes) local_index.emplace_back(layer.ranks.size() / layer.ways, -1);
  for (const auto& [shard, held] : shards) {
    local_index.at(shard.layer).at(shard.expert * slices + shard.slice) = Count(ffns[shard.layer]);
    ffns[shard.layer].push_back(held.ffn);
    layers_[shard.layer].shards.push_back(shard);
  }
  memory_ = device.LayOut([&](Arena& arena) {
    for (int i = 0; i < Count(layers_); ++i) {
      layers_[i].routes = {arena.Take<std::int32_t>(Count(routes[i].ranks)), routes[i].ways};
      layers_[i].local_index = arena.Take<std::int32_t>(Count(local_index[i]));
      layers_[i].ffns = arena.Take<Ffn>(Count(ffns[i]));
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
  Run(own, work, work.groups.awaited, has_own_tokens ? DenseRows() : dense);
  exchange.SendResults(micro_batch);
  // The shards with only local rows run while the results travel. A shard is in just one of the two groups,
  // so no weights are read twice.
  Run(own, work, work.groups.local, has_own_tokens ? dense : DenseRows());
}

void Experts::Run(const Layer& layer, const ExpertWork& work, const RowGroups& groups,
                  const DenseRows& dense) const {
  if (cached_) return cached_->Run(layer.shards, work, groups, layer.ffns, dense);
  device_.GroupedFfn(work.inputs, groups, layer.ffns, work.results, dense);
}

}  // namespace moiety
