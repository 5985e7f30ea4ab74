#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "moe/placement.h"

// Expert load balancing: where copies of a layer's experts should be, and which copy should get a token.

namespace moiety {

// A rank's capacity for experts: its host, speed and free memory.
struct RankCapacity {
  bool eligible = false;  // Whether the rank may gain and lose shards of this layer.
  int host = 0;
  double speed = 1;
  std::int64_t room = 0;  // Bytes still free.
};

// The number of tokens routed to each expert. If empty, nothing has been counted, and all weigh the same.
using ExpertLoad = std::span<const double>;

// The load balancer of one layer of a placement. It keeps each RankCapacity's `room` up to date.
class LayerBalancer {
 public:
  // `capacities` is by rank, and `slice_bytes` by slice.
  LayerBalancer(Placement& placement, int layer, std::span<RankCapacity> capacities,
                std::span<const std::int64_t> slice_bytes, ExpertLoad load = {});

  // Adds copies until the shard has `copies`: on other hosts if it can, and on the least busy ranks. Returns
  // false if no rank has room.
  bool Replicate(const ExpertShard& shard, int copies);
  // Gives every expert `copies` copies, and the hottest `redundant` more between them, as far as there is
  // room.
  void AddCopies(int copies, int redundant);
  // Moves shards from busy ranks to one that has just joined.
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
  // Moves a copy of the shard. A `from` of -1 adds a copy, and a `to` of -1 drops one.
  void Move(const ExpertShard& shard, int from, int to);

  Placement& placement_;
  int layer_;
  std::span<RankCapacity> capacities_;
  std::span<const std::int64_t> slice_bytes_;
  ExpertLoad load_;
  std::vector<double> busy_;  // Each rank's load, if each copy of a shard gets an even share of its tokens.
};

// A layer's routing table. Each shard has `ways` entries, each a rank, and a token takes one at random.
struct LayerRoutes {
  int ways = 1;
  std::vector<std::int32_t> ranks;  // By shard, then by way.

  bool operator==(const LayerRoutes&) const = default;
};

// Returns routes that send rows to a shard's first copy, except where another is less busy. Few shards split
// their rows between copies, since each copy that gets a row has to read the weights. Every shard must have a
// copy.
LayerRoutes RouteLayer(const Placement& placement, int layer, std::span<const RankCapacity> capacities,
                       ExpertLoad load);

// Returns the busiest rank's time, divided by the time that perfect balance would give.
double Imbalance(const LayerRoutes& routes, int slices, std::span<const RankCapacity> capacities,
                 ExpertLoad load);

}  // namespace moiety
