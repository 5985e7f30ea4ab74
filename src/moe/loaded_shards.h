#pragma once

#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/part_load.h"
#include "moe/moe_config.h"
#include "moe/placement.h"

namespace moiety {

// An expert shard's weights on a device. Each has its own memory, so that it can be loaded and freed alone.
struct LoadedShard {
  Ffn ffn;
  DeviceMemory memory;
  WeightDigests digests;
};
using LoadedShards = std::map<ExpertShard, LoadedShard>;
using ShardDigests = std::vector<std::pair<ExpertShard, WeightDigests>>;

// Where expert shards are loaded from, and how they are sliced.
struct ExpertSource {
  // Returns a shard's name in the weight cache.
  std::string NameOf(const ExpertShard& shard) const;

  WeightSource& weights;
  const MoeConfig& config;
  int slices;
};

// Returns once the shards are in memory, and in the weight cache if there is one.
LoadedShards LoadShards(const ExpertSource& source, std::span<const ExpertShard> shards,
                        const WeightLoader::Destination& destination);

}  // namespace moiety
