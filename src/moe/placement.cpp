#include "moe/placement.h"

#include <algorithm>
#include <limits>

namespace moiety {
namespace {

// Adds one to the count that is furthest behind its weight, of those below their limit. Returns its index,
// or -1 if all are at their limits.
int Apportion(std::vector<std::int64_t>& counts, const std::vector<double>& weights,
              const std::vector<std::int64_t>& limits) {
  int best = -1;
  double least = std::numeric_limits<double>::infinity();
  for (int i = 0; i < Count(counts); ++i) {
    if (counts[i] >= limits[i]) continue;
    const double progress = (static_cast<double>(counts[i]) + 0.5) / weights[i];
    if (progress < least) {
      least = progress;
      best = i;
    }
  }
  if (best >= 0) ++counts[best];
  return best;
}

}  // namespace

Placement::Placement(const std::vector<int>& experts_per_layer, int slices) : slices_(slices) {
  for (const int experts : experts_per_layer) table_.emplace_back(experts * slices);
}

Placement Placement::Layer(int layer) const {
  Placement single({}, slices_);
  single.table_.push_back(table_[layer]);
  return single;
}

std::vector<ExpertShard> Placement::Shards(Range layers) const {
  std::vector<ExpertShard> shards;
  for (int layer = layers.first; layer < layers.end(); ++layer) {
    for (int i = 0; i < Count(table_[layer]); ++i) shards.push_back({layer, i / slices_, i % slices_});
  }
  return shards;
}

std::vector<std::vector<ExpertShard>> Placement::ShardsByRank(int ranks) const {
  std::vector<std::vector<ExpertShard>> shards(ranks);
  for (const ExpertShard& shard : Shards({0, Count(table_)})) {
    for (const int rank : Copies(shard)) shards[rank].push_back(shard);
  }
  return shards;
}

bool Placement::Deal(Range layers, std::span<const ExpertGroup> groups) {
  std::vector<double> speeds;
  std::vector<std::int64_t> capacities;
  for (const ExpertGroup& group : groups) {
    speeds.push_back(group.speed);
    capacities.push_back(group.capacity);
  }
  std::vector<std::int64_t> quotas(groups.size());
  for (int layer = layers.first; layer < layers.end(); ++layer) {
    for (int expert = 0; expert < experts(layer); ++expert) {
      if (Apportion(quotas, speeds, capacities) < 0) return false;
    }
  }

  const std::vector<double> shares(quotas.begin(), quotas.end());
  std::vector<std::int64_t> dealt(groups.size());
  for (int layer = layers.first; layer < layers.end(); ++layer) {
    const std::vector<std::int64_t> before = dealt;
    for (int expert = 0; expert < experts(layer); ++expert) Apportion(dealt, shares, quotas);
    // Each group gets consecutive experts, since a group-limited router then sends a token to few ranks.
    for (int g = 0, expert = 0; g < Count(groups); ++g) {
      const std::vector<int>& ranks = groups[g].ranks;
      for (std::int64_t n = before[g]; n < dealt[g]; ++n, ++expert) {
        // Slices rotate over the ranks, since some are wider, and there may be fewer slices than ranks.
        const std::int64_t turn = slices_ < Count(ranks) ? n * slices_ : n;
        for (int slice = 0; slice < slices_; ++slice) {
          Copies({layer, expert, slice}).push_back(ranks[(turn + slice) % Count(ranks)]);
        }
      }
    }
  }
  return true;
}

}  // namespace moiety
