#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/messages.h"
#include "moe/balance.h"

namespace moiety {

// The shards' sizes, and the number of copies to keep.
struct ExpertPlacementConfig {
  std::vector<Range> stages;
  std::vector<std::vector<std::int64_t>> shard_bytes;  // By layer, then by slice.
  int copies = 1;
  int redundant = 0;  // Redundant experts per layer.
};

// The owner of the expert placement. It tracks which rank holds which shards, decides what each rank loads
// and frees, and routes rows to loaded copies. It keeps three placements:
//
//   home     where shards belong while every rank is up. A replacement gets back what its rank had.
//   target   home without the ranks that are missing, plus a stand-in for each shard left without a copy.
//   held     what has been loaded. A shard is freed only when all of its target's copies serve.
class ExpertPlacementManager {
 public:
  ExpertPlacementManager(ExpertPlacementConfig config, Placement home);

  // Adds a rank. `capacity.room` is all of its memory for experts. A rank that is new to the cluster needs a
  // share of them, while a replacement gets its predecessor's.
  void Arrive(int rank, int stage, const RankCapacity& capacity, bool needs_share);
  void Lose(int rank);
  // Moves these ranks' shards to the others for good. Returns false, and changes nothing, if they do not fit.
  bool Retire(std::span<const int> ranks);
  // Lets a retired rank that is still there hold shards again, as a stand-in for missing ranks.
  void Reinstate(int rank, const RankCapacity& capacity);

  // Starts a rank's next load and returns its shards, or nothing if the rank is loading or needs none. A rank
  // always gets a first load, which may be empty.
  std::optional<std::vector<ExpertShard>> StartLoad(int rank);
  void FinishLoad(int rank);
  // Ends a load that has brought nothing. The rank keeps what it holds, and gets no more until ResumeLoads.
  void FailLoad(int rank);
  void ResumeLoads(int rank);
  bool IsLoading(int rank) const { return ranks_[rank].loading.has_value(); }
  std::int64_t HeldBytes(int rank) const { return rank < Count(ranks_) ? ranks_[rank].held_bytes : 0; }

  // Returns the number of experts that have a shard with no loaded copy.
  int UncoveredExperts() const;
  // Frees second copies, so that shards with no copy can be loaded, and returns them by rank. Call only while
  // no epoch serves.
  std::map<int, std::vector<ExpertShard>> MakeRoom();
  // Describes the shards that no rank holds or can load. Returns an empty string if there are none.
  std::string DescribeUnplaced();

  // Returns, by rank, the routes and the shards to free. The ranks that have a role must cover every shard.
  std::vector<Routes> Route(const Roles& roles);

  // Rebalances for `load`, which is by layer, then by expert. Returns whether the routes should change. Call
  // only while no rank is missing or loading.
  bool Observe(const std::vector<std::vector<double>>& load, bool moves_experts);

 private:
  // The state of one rank's experts.
  struct Rank {
    RankCapacity capacity;  // Not eligible while the rank is missing or retired.
    int stage = 0;
    bool has_loaded = false;
    bool can_load = true;
    std::int64_t held_bytes = 0;
    std::optional<std::vector<ExpertShard>> loading;
    std::vector<ExpertShard> wanted;  // Target shards that the rank neither holds nor is loading.
  };

  std::int64_t BytesOf(const ExpertShard& shard) const {
    return config_.shard_bytes[shard.layer][shard.slice];
  }
  std::vector<ExpertShard> AllShards() const { return home_.Shards({0, Count(config_.shard_bytes)}); }
  // Returns each rank's capacity for a stage, with the room that `placement` leaves it.
  std::vector<RankCapacity> Capacities(int stage, const Placement& placement) const;
  // Returns the home placement with the `gone` ranks' shards moved to others, or nothing if some shard would
  // have no copy.
  std::optional<Placement> HomeWithout(const std::vector<bool>& gone) const;
  // Recomputes `target_` and each rank's wanted shards, if they are stale.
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
