#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "moe/placement.h"

// Where copies of a layer's experts should be, and which copy should get a token.

namespace moiety {

// A rank, as a place for experts.
struct RankCapacity {
  bool eligible = false;  // It may gain and lose shards of this layer.
  int host = 0;
  double speed = 1;
  std::int64_t room = 0;  // Bytes still free.
};

// By expert, the tokens that it gets. Empty if nothing has been counted: then all count the same.
using ExpertLoad = std::span<const double>;

// Edits one layer of a placement. It keeps the holders' `room` up to date.
class LayerBalancer {
 public:
  // `holders` is by rank.
  LayerBalancer(Placement& placement, int layer, std::span<RankCapacity> capacities,
                std::span<const std::int64_t> slice_bytes, ExpertLoad load = {});

  // Adds copies until the shard has `copies`: on other hosts if it can, and on the least busy ranks. Returns
  // false if no rank has room.
  bool Replicate(const ExpertShard& shard, int copies);
  // Every expert gets `copies`, and the hottest share `spares` more, as far as there is room.
  void GiveSpares(int copies, int spares);
  // Moves shards from busy ranks to one that has just come.
  void Fill(int rank);
  // Trades hot shards of busy ranks for cold shards of idle ones.
  void Swap();

 private:
  double Weight(const ExpertShard& shard) const;
  double Time(int rank, double extra = 0) const { return (busy_[rank] + extra) / capacities_[rank].speed; }
  int Busiest() const;
  std::vector<ExpertShard> ShardsOn(int rank) const;
  int Siblings(const ExpertShard& shard, int rank) const;
  bool SharesHost(const ExpertShard& shard, int rank, int ignored) const;
  bool CanMove(const ExpertShard& shard, int from, int to) const;
  // Either may be -1.
  void Move(const ExpertShard& shard, int from, int to);

  Placement& placement_;
  int layer_;
  std::span<RankCapacity> capacities_;
  std::span<const std::int64_t> slice_bytes_;
  ExpertLoad load_;
  std::vector<double> busy_;  // By rank, if each copy of a shard gets an even share of its tokens.
};

// Where a layer's rows go. A token takes one of a shard's ways at random.
struct LayerRoutes {
  int ways = 1;
  std::vector<std::int32_t> ranks;  // By shard, then by way.

  bool operator==(const LayerRoutes&) const = default;
};

// Rows go to a shard's first copy, except where another is less busy. Few shards are shared between their
// copies, since each copy that gets a row has to read the weights. Every shard must have a copy.
LayerRoutes RouteLayer(const Placement& placement, int layer, std::span<const RankCapacity> capacities,
                       ExpertLoad load);

// The time of the busiest rank, over the time that perfect balance would give.
double Imbalance(const LayerRoutes& routes, int slices, std::span<const RankCapacity> capacities,
                 ExpertLoad load);

}  // namespace moiety
