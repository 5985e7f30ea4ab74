#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "base/split.h"

namespace moiety {

// A slice of an expert: what is placed, loaded and moved. The cut is fixed when an engine starts.
struct ExpertShard {
  int layer = 0;
  int expert = 0;
  int slice = 0;

  auto operator<=>(const ExpertShard&) const = default;  // NOLINT: clang-tidy 14 misreads it
};

// A group of ranks among which experts are sliced. A group of one rank holds all of its experts' slices.
struct ExpertGroup {
  std::vector<int> ranks;
  double speed = 1;
  std::int64_t capacity = 0;  // In experts.
};

// The table of which ranks hold which experts: (layer, expert, slice) -> copies. Everything that needs an
// expert looks it up here; nothing derives its rank from its number.
class Placement {
 public:
  Placement() = default;
  // Makes a table in which no shard has a copy yet.
  Placement(const std::vector<int>& experts_per_layer, int slices);

  int slices() const { return slices_; }
  int experts(int layer) const { return Count(table_[layer]) / slices_; }

  const std::vector<int>& Copies(const ExpertShard& shard) const {
    return table_[shard.layer][shard.expert * slices_ + shard.slice];
  }
  std::vector<int>& Copies(const ExpertShard& shard) {
    return table_[shard.layer][shard.expert * slices_ + shard.slice];
  }

  bool Holds(int rank, const ExpertShard& shard) const { return std::ranges::count(Copies(shard), rank) > 0; }

  // Returns one layer as a placement of its own, to try changes on.
  Placement Layer(int layer) const;
  void SetLayer(int layer, Placement single) { table_[layer] = std::move(single.table_.front()); }

  // Returns the shards of some layers, or those of each rank, in ascending order.
  std::vector<ExpertShard> Shards(Range layers) const;
  std::vector<std::vector<ExpertShard>> ShardsByRank(int ranks) const;

  // Gives each expert of these layers one copy. A group's share follows its speed until it is full, and is
  // about the same in every layer. Returns false, and places nothing, if the groups lack the capacity.
  bool Deal(Range layers, std::span<const ExpertGroup> groups);

 private:
  int slices_ = 1;
  std::vector<std::vector<std::vector<int>>> table_;  // By layer, then by expert and slice.
};

}  // namespace moiety
