#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/messages.h"
#include "moe/balance.h"

namespace moiety {

struct ExpertPlacementConfig {
  std::vector<Range> stages;
  std::vector<std::vector<std::int64_t>> shard_bytes;  // By layer, then by slice.
  int copies = 1;
  int spares = 0;  // Per layer.
};

// Knows which rank has which experts, decides what each should load and free, and routes rows to what is
// there. It keeps three placements:
//
//   home     where shards belong while every rank is up. A replacement gets back what its rank had.
//   target   home without the ranks that are missing, plus a stand-in for each shard that this leaves out.
//   held     what has been loaded. A shard is freed only when all of its target's copies serve.
class ExpertPlacementManager {
 public:
  ExpertPlacementManager(ExpertPlacementConfig config, Placement home);

  // `holder.room` is all that the rank has for experts. One that is new to the cluster needs a share.
  void Arrive(int rank, int stage, const RankCapacity& capacity, bool needs_share);
  void Lose(int rank);
  // Gives these ranks' shards to the others for good. Returns false, and changes nothing, if they do not fit.
  bool Retire(std::span<const int> ranks);

  // What the rank should load now, if it is not loading already. Its first load may be empty.
  std::optional<std::vector<ExpertShard>> StartLoad(int rank);
  void FinishLoad(int rank);
  bool IsLoading(int rank) const { return ranks_[rank].loading.has_value(); }
  std::int64_t HeldBytes(int rank) const { return rank < Count(ranks_) ? ranks_[rank].held_bytes : 0; }

  // The experts with a shard of which no copy is loaded.
  int UncoveredExperts() const;
  // For when nothing is routed: by rank, second copies to free, so that shards with none can be loaded.
  std::map<int, std::vector<ExpertShard>> MakeRoom();
  // Names the shards that no rank has, and none has room for. Empty if there are none.
  std::string DescribeUnplaced();

  // By rank, for those that have a role. Every shard must be covered by them.
  std::vector<Routes> Route(const Roles& roles);

  // For when no rank is missing or loading. `load` is by layer, then by expert. Returns whether the routes
  // should change.
  bool Observe(const std::vector<std::vector<double>>& load, bool moves_experts);

 private:
  struct Rank {
    RankCapacity capacity;  // Not eligible while the rank is missing or retired.
    int stage = 0;
    bool has_loaded = false;
    std::int64_t held_bytes = 0;
    std::optional<std::vector<ExpertShard>> loading;
    std::vector<ExpertShard> wanted;  // Of the target, what it neither holds nor is loading.
  };

  std::int64_t BytesOf(const ExpertShard& shard) const {
    return config_.shard_bytes[shard.layer][shard.slice];
  }
  std::vector<ExpertShard> AllShards() const { return home_.Shards({0, Count(config_.shard_bytes)}); }
  // With the room that `placement` leaves them.
  std::vector<RankCapacity> Capacities(int stage, const Placement& placement) const;
  // Unset if some shard would have no copy.
  std::optional<Placement> HomeWithout(const std::vector<bool>& gone) const;
  void Retarget();
  std::vector<ExpertShard> UnplacedShards(Range layers);
  void Free(int rank, const ExpertShard& shard);

  ExpertPlacementConfig config_;
  Placement home_;
  Placement target_;
  Placement held_;
  std::vector<Rank> ranks_;
  std::vector<std::vector<double>> load_;
  std::vector<LayerRoutes> routes_;
  bool target_is_stale_ = true;
};

}  // namespace moiety
