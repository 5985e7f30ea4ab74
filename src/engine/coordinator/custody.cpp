#include "engine/coordinator/custody.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <set>
#include <utility>

#include "base/error.h"

namespace moiety {
namespace {

// Counts are noisy, and a change is not free.
constexpr double kLeastGain = 1.03;

Placement Emptied(Placement placement, std::span<const Unit> units) {
  for (const Unit& unit : units) placement.Copies(unit).clear();
  return placement;
}

}  // namespace

Custody::Custody(CustodyConfig config, Placement home)
    : config_(std::move(config)),
      home_(std::move(home)),
      held_(Emptied(home_, AllUnits())),
      load_(config_.unit_bytes.size()),
      routes_(config_.unit_bytes.size()) {
  target_ = held_;
  for (const Unit& unit : AllUnits()) {
    ranks_.resize(std::max(Count(ranks_), std::ranges::max(home_.Copies(unit)) + 1));
  }
}

std::vector<Holder> Custody::Holders(int stage, const Placement& placement) const {
  std::vector<Holder> holders;
  holders.reserve(ranks_.size());
  for (const Rank& rank : ranks_) holders.emplace_back(rank.holder).eligible &= rank.stage == stage;
  for (const Unit& unit : placement.Units(config_.stages[stage])) {
    for (const int rank : placement.Copies(unit)) holders[rank].room -= BytesOf(unit);
  }
  return holders;
}

void Custody::Arrive(int rank, int stage, const Holder& holder, bool needs_share) {
  ranks_.resize(std::max(Count(ranks_), rank + 1));
  ranks_[rank] = {holder, stage};
  ranks_[rank].holder.eligible = true;
  target_is_stale_ = true;
  if (!needs_share) return;
  std::vector<Holder> holders = Holders(stage, home_);
  // A small rank's room is spread over the layers, so that it helps in each.
  std::int64_t room = std::exchange(holders[rank].room, 0);
  for (int layer = config_.stages[stage].first, end = config_.stages[stage].end(); layer < end; ++layer) {
    holders[rank].room += room / (end - layer);
    room -= room / (end - layer);
    LayerBalancer balancer(home_, layer, holders, config_.unit_bytes[layer]);
    for (const Unit& unit : home_.Units({layer, 1})) balancer.Replicate(unit, config_.copies);
    balancer.Fill(rank);
  }
}

void Custody::Lose(int rank) {
  for (const Unit& unit : AllUnits()) std::erase(held_.Copies(unit), rank);
  ranks_[rank] = {.holder = {.host = ranks_[rank].holder.host}};
  target_is_stale_ = true;
}

bool Custody::Retire(std::span<const int> ranks) {
  ranks_.resize(std::max(Count(ranks_), std::ranges::max(ranks) + 1));
  Placement home = home_;
  for (const Unit& unit : AllUnits()) {
    std::erase_if(home.Copies(unit), [&](int rank) { return std::ranges::count(ranks, rank) > 0; });
  }
  for (int stage = 0; stage < Count(config_.stages); ++stage) {
    std::vector<Holder> holders = Holders(stage, home);
    for (const int rank : ranks) holders[rank].eligible = false;
    // Every unit's first copy, before any second.
    for (int copies = 1; copies <= config_.copies; ++copies) {
      for (int layer = config_.stages[stage].first; layer < config_.stages[stage].end(); ++layer) {
        LayerBalancer balancer(home, layer, holders, config_.unit_bytes[layer]);
        for (const Unit& unit : home.Units({layer, 1})) {
          if (!balancer.Replicate(unit, copies) && copies == 1) return false;
        }
      }
    }
  }
  home_ = std::move(home);
  for (const int rank : ranks) ranks_[rank].holder.eligible = false;
  target_is_stale_ = true;
  return true;
}

void Custody::Retarget() {
  if (!std::exchange(target_is_stale_, false)) return;
  // What is loaded or on its way takes room, whether it is wanted or not.
  Placement present = held_;
  std::vector<Holder> holders;
  for (int rank = 0; rank < Count(ranks_); ++rank) {
    Rank& state = ranks_[rank];
    holders.emplace_back(state.holder).room -= state.held_bytes;
    for (const Unit& unit : state.loading.value_or(std::vector<Unit>())) {
      present.Copies(unit).push_back(rank);
      holders[rank].room -= BytesOf(unit);
    }
    state.wanted.clear();
  }

  for (const Unit& unit : AllUnits()) {
    std::vector<int>& copies = target_.Copies(unit);
    copies.clear();
    for (const int rank : home_.Copies(unit)) {
      const std::int64_t bytes = present.Holds(rank, unit) ? 0 : BytesOf(unit);
      if (!holders[rank].eligible || holders[rank].room < bytes) continue;
      holders[rank].room -= bytes;
      copies.push_back(rank);
    }
    for (const int rank : present.Copies(unit)) {
      if (copies.empty() && holders[rank].eligible) copies.push_back(rank);
    }
  }
  for (int stage = 0; stage < Count(config_.stages); ++stage) {
    for (int rank = 0; rank < Count(ranks_); ++rank) {
      holders[rank].eligible = ranks_[rank].holder.eligible && ranks_[rank].stage == stage;
    }
    for (int layer = config_.stages[stage].first; layer < config_.stages[stage].end(); ++layer) {
      LayerBalancer balancer(target_, layer, holders, config_.unit_bytes[layer]);
      for (const Unit& unit : target_.Units({layer, 1})) balancer.Replicate(unit, 1);
    }
  }
  for (const Unit& unit : AllUnits()) {
    for (const int rank : target_.Copies(unit)) {
      if (!present.Holds(rank, unit)) ranks_[rank].wanted.push_back(unit);
    }
  }
}

std::optional<std::vector<Unit>> Custody::StartLoad(int rank) {
  Retarget();
  Rank& state = ranks_[rank];
  if (state.loading || (state.has_loaded && state.wanted.empty())) return std::nullopt;
  return state.loading = std::exchange(state.wanted, {});
}

void Custody::FinishLoad(int rank) {
  Rank& state = ranks_[rank];
  for (const Unit& unit : std::exchange(state.loading, {}).value_or(std::vector<Unit>())) {
    held_.Copies(unit).push_back(rank);
    state.held_bytes += BytesOf(unit);
  }
  state.has_loaded = true;
}

bool Custody::Covered() const {
  return std::ranges::none_of(AllUnits(), [&](const Unit& unit) { return held_.Copies(unit).empty(); });
}

std::string Custody::Homeless() {
  Retarget();
  std::set<std::pair<int, int>> experts;
  std::int64_t bytes = 0;
  for (const Unit& unit : AllUnits()) {
    if (!target_.Copies(unit).empty() || !held_.Copies(unit).empty()) continue;
    experts.emplace(unit.layer, unit.expert);
    bytes += BytesOf(unit);
  }
  if (experts.empty()) return "";
  return fmt::format("no rank has room for {} experts ({}), among them expert {} of layer {}", experts.size(),
                     FormatBytes(bytes), experts.begin()->second, experts.begin()->first);
}

std::vector<Routes> Custody::Route(const Roles& roles) {
  Retarget();
  std::vector<Routes> routes(roles.size());
  Placement serving = target_;
  for (const Unit& unit : AllUnits()) {
    const auto serves = [&](int rank) { return roles[rank] && held_.Holds(rank, unit); };
    std::vector<int>& copies = serving.Copies(unit);
    const bool arrived = std::erase_if(copies, std::not_fn(serves)) == 0 && !copies.empty();
    for (const int rank : std::vector(held_.Copies(unit))) {
      if (copies.empty() && serves(rank)) copies.push_back(rank);
      if (!arrived || !serves(rank) || serving.Holds(rank, unit)) continue;
      routes[rank].unneeded.push_back(unit);
      std::erase(held_.Copies(unit), rank);
      ranks_[rank].held_bytes -= BytesOf(unit);
      target_is_stale_ = true;  // The room may let a load go ahead.
    }
  }
  for (int stage = 0; stage < Count(config_.stages); ++stage) {
    const std::vector<Holder> holders = Holders(stage, serving);
    std::vector<LayerRoutes> layers(routes_.size());
    for (int layer = config_.stages[stage].first; layer < config_.stages[stage].end(); ++layer) {
      layers[layer] = routes_[layer] = RouteLayer(serving, layer, holders, load_[layer]);
    }
    for (const int rank : RanksWhere(roles, [&](const Role& role) { return role.stage == stage; })) {
      routes[rank].layers = layers;
    }
  }
  return routes;
}

bool Custody::Observe(const std::vector<std::vector<double>>& load, bool moves_experts) {
  bool changed = false;
  for (int stage = 0; stage < Count(config_.stages); ++stage) {
    std::vector<Holder> holders = Holders(stage, home_);
    for (int layer = config_.stages[stage].first; layer < config_.stages[stage].end(); ++layer) {
      if (load[layer].empty()) continue;
      const auto imbalance = [&](const LayerRoutes& routes) {
        return Imbalance(routes, home_.slices(), holders, load[layer]);
      };
      const double rerouted = imbalance(RouteLayer(home_, layer, holders, load[layer]));
      bool gains = rerouted * kLeastGain < imbalance(routes_[layer]);
      if (moves_experts) {
        const std::vector<Holder> before = holders;
        Placement moved = home_.Layer(layer);
        LayerBalancer balancer(moved, 0, holders, config_.unit_bytes[layer], load[layer]);
        balancer.GiveSpares(config_.copies, config_.spares);
        balancer.Swap();
        if (imbalance(RouteLayer(moved, 0, holders, load[layer])) * kLeastGain < rerouted) {
          home_.SetLayer(layer, std::move(moved));
          gains = target_is_stale_ = true;
        } else {
          holders = before;
        }
      }
      if (gains) load_[layer] = load[layer];
      changed |= gains;
    }
  }
  return changed;
}

}  // namespace moiety
