#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/messages.h"
#include "moe/balance.h"

namespace moiety {

struct CustodyConfig {
  std::vector<Range> stages;
  std::vector<std::vector<std::int64_t>> unit_bytes;  // By layer, then by slice.
  int copies = 1;
  int spares = 0;  // Per layer.
};

// Knows which rank has which experts, decides what each should load and free, and routes rows to what is
// there. It keeps three placements:
//
//   home     where units belong while every rank is up. A replacement gets back what its rank had.
//   target   home without the ranks that are missing, plus a stand-in for each unit that this leaves out.
//   held     what has been loaded. A unit is freed only when all of its target's copies serve.
class Custody {
 public:
  Custody(CustodyConfig config, Placement home);

  // `holder.room` is all that the rank has for experts. One that is new to the cluster needs a share.
  void Arrive(int rank, int stage, const Holder& holder, bool needs_share);
  void Lose(int rank);
  // Gives these ranks' units to the others for good. Returns false, and changes nothing, if they do not fit.
  bool Retire(std::span<const int> ranks);

  // What the rank should load now, if it is not loading already. Its first load may be empty.
  std::optional<std::vector<Unit>> StartLoad(int rank);
  void FinishLoad(int rank);
  bool IsLoading(int rank) const { return ranks_[rank].loading.has_value(); }
  std::int64_t HeldBytes(int rank) const { return rank < Count(ranks_) ? ranks_[rank].held_bytes : 0; }

  // The experts with a unit of which no copy is loaded.
  int UncoveredExperts() const;
  // For when nothing is routed: by rank, second copies to free, so that units with none can be loaded.
  std::map<int, std::vector<Unit>> MakeRoom();
  // Names the units that no rank has, and none has room for. Empty if there are none.
  std::string Homeless();

  // By rank, for those that have a role. Every unit must be covered by them.
  std::vector<Routes> Route(const Roles& roles);

  // For when no rank is missing or loading. `load` is by layer, then by expert. Returns whether the routes
  // should change.
  bool Observe(const std::vector<std::vector<double>>& load, bool moves_experts);

 private:
  struct Rank {
    Holder holder;  // Not eligible while the rank is missing or retired.
    int stage = 0;
    bool has_loaded = false;
    std::int64_t held_bytes = 0;
    std::optional<std::vector<Unit>> loading;
    std::vector<Unit> wanted;  // Of the target, what it neither holds nor is loading.
  };

  std::int64_t BytesOf(const Unit& unit) const { return config_.unit_bytes[unit.layer][unit.slice]; }
  std::vector<Unit> AllUnits() const { return home_.Units({0, Count(config_.unit_bytes)}); }
  // With the room that `placement` leaves them.
  std::vector<Holder> Holders(int stage, const Placement& placement) const;
  // Unset if some unit would have no copy.
  std::optional<Placement> HomeWithout(const std::vector<bool>& gone) const;
  void Retarget();
  std::vector<Unit> HomelessUnits(Range layers);
  void Free(int rank, const Unit& unit);

  CustodyConfig config_;
  Placement home_;
  Placement target_;
  Placement held_;
  std::vector<Rank> ranks_;
  std::vector<std::vector<double>> load_;
  std::vector<LayerRoutes> routes_;
  bool target_is_stale_ = true;
};

}  // namespace moiety
