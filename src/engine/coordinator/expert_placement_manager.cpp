#include "engine/coordinator/expert_placement_manager.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <set>
#include <utility>

#include "base/error.h"

namespace moiety {
namespace {

// The least gain for which a layer is rebalanced: token counts are noisy, and a change is not free.
constexpr double kLeastGain = 1.03;

Placement Emptied(Placement placement, std::span<const ExpertShard> shards) {
  for (const ExpertShard& shard : shards) placement.Copies(shard).clear();
  return placement;
}

}  // namespace

ExpertPlacementManager::ExpertPlacementManager(ExpertPlacementConfig config, Placement home)
    : config_(std::move(config)),
      home_(std::move(home)),
      held_(Emptied(home_, AllShards())),
      load_(config_.shard_bytes.size()),
      routes_(config_.shard_bytes.size()) {
  target_ = held_;
  for (const ExpertShard& shard : AllShards()) {
    ranks_.resize(std::max(Count(ranks_), std::ranges::max(home_.Copies(shard)) + 1));
  }
}

std::vector<RankCapacity> ExpertPlacementManager::Capacities(int stage, const Placement& placement) const {
  std::vector<RankCapacity> capacities;
  capacities.reserve(ranks_.size());
  for (const Rank& rank : ranks_) capacities.emplace_back(rank.capacity).eligible &= rank.stage == stage;
  for (const ExpertShard& shard : placement.Shards(config_.stages[stage])) {
    for (const int rank : placement.Copies(shard)) capacities[rank].room -= BytesOf(shard);
  }
  return capacities;
}

void ExpertPlacementManager::Arrive(int rank, int stage, const RankCapacity& capacity, bool needs_share) {
  ranks_.resize(std::max(Count(ranks_), rank + 1));
  ranks_[rank] = {capacity, stage};
  target_is_stale_ = true;
  if (!needs_share || !capacity.eligible) return;
  std::vector<RankCapacity> capacities = Capacities(stage, home_);
  // A small rank's room is spread over the layers, so that it helps in each.
  std::int64_t room = std::exchange(capacities[rank].room, 0);
  for (int layer = config_.stages[stage].first, end = config_.stages[stage].end(); layer < end; ++layer) {
    capacities[rank].room += room / (end - layer);
    room -= room / (end - layer);
    LayerBalancer balancer(home_, layer, capacities, config_.shard_bytes[layer]);
    for (const ExpertShard& shard : home_.Shards({layer, 1})) balancer.Replicate(shard, config_.copies);
    balancer.Fill(rank);
  }
}

void ExpertPlacementManager::Lose(int rank) {
  for (const ExpertShard& shard : AllShards()) std::erase(held_.Copies(shard), rank);
  ranks_[rank] = {.capacity = {.host = ranks_[rank].capacity.host}};
  target_is_stale_ = true;
}

std::optional<Placement> ExpertPlacementManager::HomeWithout(const std::vector<bool>& gone) const {
  Placement home = home_;
  for (const ExpertShard& shard : AllShards())
    std::erase_if(home.Copies(shard), [&](int rank) { return gone[rank]; });
  for (int stage = 0; stage < Count(config_.stages); ++stage) {
    std::vector<RankCapacity> capacities = Capacities(stage, home);
    for (int rank = 0; rank < Count(capacities); ++rank) capacities[rank].eligible &= !gone[rank];
    // Every shard's first copy, before any second.
    for (int copies = 1; copies <= config_.copies; ++copies) {
      for (int layer = config_.stages[stage].first; layer < config_.stages[stage].end(); ++layer) {
        LayerBalancer balancer(home, layer, capacities, config_.shard_bytes[layer]);
        for (const ExpertShard& shard : home.Shards({layer, 1})) {
          if (!balancer.Replicate(shard, copies) && copies == 1) return std::nullopt;
        }
      }
    }
  }
  return home;
}

bool ExpertPlacementManager::Retire(std::span<const int> ranks) {
  ranks_.resize(std::max(Count(ranks_), std::ranges::max(ranks) + 1));
  std::vector<bool> gone(ranks_.size());
  for (const int rank : ranks) gone[rank] = true;
  std::optional<Placement> home = HomeWithout(gone);
  // The remaining ranks must also have room for the shards of the ranks that are missing.
  for (int rank = 0; rank < Count(gone); ++rank) gone[rank] = gone[rank] || !ranks_[rank].capacity.eligible;
  if (!home || !HomeWithout(gone)) return false;
  home_ = std::move(*home);
  for (const int rank : ranks) ranks_[rank].capacity.eligible = false;
  target_is_stale_ = true;
  return true;
}

void ExpertPlacementManager::Reinstate(int rank, const RankCapacity& capacity) {
  ranks_[rank].capacity = capacity;
  target_is_stale_ = true;
}

void ExpertPlacementManager::Retarget() {
  if (!std::exchange(target_is_stale_, false)) return;
  // Shards that are loaded or loading take room, whether they are wanted or not.
  Placement present = held_;
  std::vector<RankCapacity> capacities;
  for (int rank = 0; rank < Count(ranks_); ++rank) {
    Rank& state = ranks_[rank];
    capacities.emplace_back(state.capacity).room -= state.held_bytes;
    for (const ExpertShard& shard : state.loading.value_or(std::vector<ExpertShard>())) {
      present.Copies(shard).push_back(rank);
      capacities[rank].room -= BytesOf(shard);
    }
    if (!state.can_load) capacities[rank].room = 0;
    state.wanted.clear();
  }

  const auto claim = [&](const ExpertShard& shard, int rank) {
    const std::int64_t bytes = present.Holds(rank, shard) ? 0 : BytesOf(shard);
    if (!ranks_[rank].capacity.eligible || capacities[rank].room < bytes || target_.Holds(rank, shard))
      return;
    capacities[rank].room -= bytes;
    target_.Copies(shard).push_back(rank);
  };

  // One copy of every shard gets room before a second of any.
  for (const ExpertShard& shard : AllShards()) {
    std::vector<int>& copies = target_.Copies(shard);
    copies.clear();
    for (const int rank : home_.Copies(shard)) {
      if (present.Holds(rank, shard)) claim(shard, rank);
    }
    for (const Placement* choices : {&home_, &present}) {
      for (const int rank : choices->Copies(shard)) {
        if (copies.empty()) claim(shard, rank);
      }
    }
  }
  for (int stage = 0; stage < Count(config_.stages); ++stage) {
    for (int rank = 0; rank < Count(ranks_); ++rank) {
      capacities[rank].eligible = ranks_[rank].capacity.eligible && ranks_[rank].stage == stage;
    }
    for (int layer = config_.stages[stage].first; layer < config_.stages[stage].end(); ++layer) {
      LayerBalancer balancer(target_, layer, capacities, config_.shard_bytes[layer]);
      for (const ExpertShard& shard : target_.Shards({layer, 1})) balancer.Replicate(shard, 1);
    }
  }
  for (const ExpertShard& shard : AllShards()) {
    const std::vector<int>& home = home_.Copies(shard);
    for (const int rank : home) claim(shard, rank);
    // A copy that was to move stays where it is while its new home cannot load it.
    const bool is_stuck = std::ranges::any_of(home, [&](int rank) { return !ranks_[rank].can_load; });
    for (const int rank : present.Copies(shard)) {
      if (is_stuck && target_.Copies(shard).size() < home.size()) claim(shard, rank);
    }
    std::ranges::sort(target_.Copies(shard), {}, [&](int rank) { return std::ranges::find(home, rank); });
    for (const int rank : target_.Copies(shard)) {
      if (!present.Holds(rank, shard)) ranks_[rank].wanted.push_back(shard);
    }
  }
}

std::optional<std::vector<ExpertShard>> ExpertPlacementManager::StartLoad(int rank) {
  Retarget();
  Rank& state = ranks_[rank];
  if (state.loading || (state.has_loaded && state.wanted.empty())) return std::nullopt;
  return state.loading = std::exchange(state.wanted, {});
}

void ExpertPlacementManager::FinishLoad(int rank) {
  Rank& state = ranks_[rank];
  for (const ExpertShard& shard : std::exchange(state.loading, {}).value_or(std::vector<ExpertShard>())) {
    held_.Copies(shard).push_back(rank);
    state.held_bytes += BytesOf(shard);
  }
  state.has_loaded = true;
}

void ExpertPlacementManager::FailLoad(int rank) {
  ranks_[rank].loading.reset();
  ranks_[rank].can_load = false;
  target_is_stale_ = true;
}

void ExpertPlacementManager::ResumeLoads(int rank) {
  ranks_[rank].can_load = true;
  target_is_stale_ = true;
}

int ExpertPlacementManager::UncoveredExperts() const {
  std::set<std::pair<int, int>> uncovered;
  for (const ExpertShard& shard : AllShards()) {
    if (held_.Copies(shard).empty()) uncovered.emplace(shard.layer, shard.expert);
  }
  return Count(uncovered);
}

std::vector<ExpertShard> ExpertPlacementManager::UnplacedShards(Range layers) {
  Retarget();
  std::vector<ExpertShard> shards = home_.Shards(layers);
  std::erase_if(shards, [&](const ExpertShard& shard) {
    return !target_.Copies(shard).empty() || !held_.Copies(shard).empty();
  });
  return shards;
}

std::map<int, std::vector<ExpertShard>> ExpertPlacementManager::MakeRoom() {
  std::map<int, std::vector<ExpertShard>> freed;
  for (const Range& layers : config_.stages) {
    std::int64_t needed = 0;
    for (const ExpertShard& shard : UnplacedShards(layers)) needed += BytesOf(shard);
    for (const ExpertShard& shard : home_.Shards(layers)) {
      const std::vector<int>& copies = held_.Copies(shard);
      const auto stays = [&](int rank) { return ranks_[rank].capacity.eligible; };
      if (needed <= 0 || std::ranges::count_if(copies, stays) < 2) continue;
      const auto spare = std::find_if(copies.rbegin(), copies.rend(),
                                      [&](int rank) { return stays(rank) && ranks_[rank].can_load; });
      if (spare == copies.rend()) continue;
      const int rank = *spare;
      Free(rank, shard);
      freed[rank].push_back(shard);
      needed -= BytesOf(shard);
    }
  }
  return freed;
}

void ExpertPlacementManager::Free(int rank, const ExpertShard& shard) {
  std::erase(held_.Copies(shard), rank);
  ranks_[rank].held_bytes -= BytesOf(shard);
  target_is_stale_ = true;  // The room may let a load go ahead.
}

std::string ExpertPlacementManager::DescribeUnplaced() {
  std::set<std::pair<int, int>> experts;
  std::int64_t bytes = 0;
  for (const ExpertShard& shard : UnplacedShards({0, Count(config_.shard_bytes)})) {
    experts.emplace(shard.layer, shard.expert);
    bytes += BytesOf(shard);
  }
  if (experts.empty()) return "";
  return fmt::format("no rank {} {} experts ({}), among them expert {} of layer {}",
                     std::ranges::all_of(ranks_, &Rank::can_load) ? "has room for" : "can load",
                     experts.size(), FormatBytes(bytes), experts.begin()->second, experts.begin()->first);
}

std::vector<Routes> ExpertPlacementManager::Route(const Roles& roles) {
  Retarget();
  std::vector<Routes> routes(roles.size());
  Placement serving = target_;
  for (const ExpertShard& shard : AllShards()) {
    const auto serves = [&](int rank) { return roles[rank] && held_.Holds(rank, shard); };
    std::vector<int>& copies = serving.Copies(shard);
    const bool arrived = std::erase_if(copies, std::not_fn(serves)) == 0 && !copies.empty();
    for (const int rank : std::vector(held_.Copies(shard))) {
      if (copies.empty() && serves(rank)) copies.push_back(rank);
      if (!arrived || !serves(rank) || serving.Holds(rank, shard)) continue;
      routes[rank].unneeded.push_back(shard);
      Free(rank, shard);
    }
  }
  for (int stage = 0; stage < Count(config_.stages); ++stage) {
    const std::vector<RankCapacity> capacities = Capacities(stage, serving);
    std::vector<LayerRoutes> layers(routes_.size());
    for (int layer = config_.stages[stage].first; layer < config_.stages[stage].end(); ++layer) {
      layers[layer] = routes_[layer] = RouteLayer(serving, layer, capacities, load_[layer]);
    }
    for (const int rank : RanksWhere(roles, [&](const Role& role) { return role.stage == stage; })) {
      routes[rank].layers = layers;
    }
  }
  return routes;
}

bool ExpertPlacementManager::Observe(const std::vector<std::vector<double>>& load, bool moves_experts) {
  bool changed = false;
  for (int stage = 0; stage < Count(config_.stages); ++stage) {
    std::vector<RankCapacity> capacities = Capacities(stage, home_);
    for (int layer = config_.stages[stage].first; layer < config_.stages[stage].end(); ++layer) {
      if (load[layer].empty()) continue;
      const auto imbalance = [&](const LayerRoutes& routes) {
        return Imbalance(routes, home_.slices(), capacities, load[layer]);
      };
      const double rerouted = imbalance(RouteLayer(home_, layer, capacities, load[layer]));
      bool gains = rerouted * kLeastGain < imbalance(routes_[layer]);
      if (moves_experts) {
        const std::vector<RankCapacity> before = capacities;
        Placement moved = home_.Layer(layer);
        LayerBalancer balancer(moved, 0, capacities, config_.shard_bytes[layer], load[layer]);
        balancer.AddCopies(config_.copies, config_.redundant);
        balancer.Swap();
        if (imbalance(RouteLayer(moved, 0, capacities, load[layer])) * kLeastGain < rerouted) {
          home_.SetLayer(layer, std::move(moved));
          gains = target_is_stale_ = true;
        } else {
          capacities = before;
        }
      }
      if (gains) load_[layer] = load[layer];
      changed |= gains;
    }
  }
  return changed;
}

}  // namespace moiety
