#include "moe/loaded_shards.h"

#include <fmt/format.h>

#include <deque>

#include "moe/ffn_weights.h"

namespace moiety {

std::string ExpertSource::NameOf(const ExpertShard& shard) const {
  return fmt::format("layer-{}-expert-{}-slice-{}-of-{}", shard.layer, shard.expert, shard.slice, slices);
}

LoadedShards LoadShards(const ExpertSource& source, std::span<const ExpertShard> shards,
                        const WeightLoader::Destination& destination) {
  // All shards are allocated before any is touched, so that huge pages can span neighbours.
  LoadedShards loaded;
  for (const ExpertShard& shard : shards) {
    WeightLoader counter(source.weights.checkpoint, source.weights.options);
    LoadExpert(counter, source.config, shard, source.slices);
    loaded[shard].memory = PartLoad::Allocate(*destination.device, counter.bytes());
  }
  std::deque<PartLoad> loads;
  for (const ExpertShard& shard : shards)
    loads.emplace_back(source.weights, destination, source.NameOf(shard), loaded[shard].memory);
  for (int i = 0; i < Count(shards); ++i) {
    LoadedShard& held = loaded[shards[i]];
    held.digests = loads[i].Finish([&](WeightLoader& loader) {
      held.ffn = LoadExpert(loader, source.config, shards[i], source.slices);
    });
  }
  for (PartLoad& load : loads) load.AwaitWrite();
  return loaded;
}

}  // namespace moiety
