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
  target_is_stale_ = true;
  if (!needs_share || !holder.eligible) return;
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

std::optional<Placement> Custody::HomeWithout(const std::vector<bool>& gone) const {
  Placement home = home_;
  for (const Unit& unit : AllUnits()) std::erase_if(home.Copies(unit), [&](int rank) { return gone[rank]; });
  for (int stage = 0; stage < Count(config_.stages); ++stage) {
    std::vector<Holder> holders = Holders(stage, home);
    for (int rank = 0; rank < Count(holders); ++rank) holders[rank].eligible &= !gone[rank];
    // Every unit's first copy, before any second.
    for (int copies = 1; copies <= config_.copies; ++copies) {
      for (int layer = config_.stages[stage].first; layer < config_.stages[stage].end(); ++layer) {
        LayerBalancer balancer(home, layer, holders, config_.unit_bytes[layer]);
        for (const Unit& unit : home.Units({layer, 1})) {
          if (!balancer.Replicate(unit, copies) && copies == 1) return std::nullopt;
        }
      }
    }
  }
  return home;
}

bool Custody::Retire(std::span<const int> ranks) {
  ranks_.resize(std::max(Count(ranks_), std::ranges::max(ranks) + 1));
  std::vector<bool> gone(ranks_.size());
  for (const int rank : ranks) gone[rank] = true;
  std::optional<Placement> home = HomeWithout(gone);
  // The others must also go on standing in for the ranks that are missing.
  for (int rank = 0; rank < Count(gone); ++rank) gone[rank] = gone[rank] || !ranks_[rank].holder.eligible;
  if (!home || !HomeWithout(gone)) return false;
  home_ = std::move(*home);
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

  const auto claim = [&](const Unit& unit, int rank) {
    const std::int64_t bytes = present.Holds(rank, unit) ? 0 : BytesOf(unit);
    if (!ranks_[rank].holder.eligible || holders[rank].room < bytes || target_.Holds(rank, unit)) return;
    holders[rank].room -= bytes;
    target_.Copies(unit).push_back(rank);
  };

  // One copy of every unit gets room before a second of any.
  for (const Unit& unit : AllUnits()) {
    std::vector<int>& copies = target_.Copies(unit);
    copies.clear();
    for (const int rank : home_.Copies(unit)) {
      if (present.Holds(rank, unit)) claim(unit, rank);
    }
    for (const Placement* choices : {&home_, &present}) {
      for (const int rank : choices->Copies(unit)) {
        if (copies.empty()) claim(unit, rank);
      }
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
    const std::vector<int>& home = home_.Copies(unit);
    for (const int rank : home) claim(unit, rank);
    std::ranges::sort(target_.Copies(unit), {}, [&](int rank) { return std::ranges::find(home, rank); });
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

int Custody::UncoveredExperts() const {
  std::set<std::pair<int, int>> uncovered;
  for (const Unit& unit : AllUnits()) {
    if (held_.Copies(unit).empty()) uncovered.emplace(unit.layer, unit.expert);
  }
  return Count(uncovered);
}

std::vector<Unit> Custody::HomelessUnits(Range layers) {
  Retarget();
  std::vector<Unit> units = home_.Units(layers);
  std::erase_if(
      units, [&](const Unit& unit) { return !target_.Copies(unit).empty() || !held_.Copies(unit).empty(); });
  return units;
}

std::map<int, std::vector<Unit>> Custody::MakeRoom() {
  std::map<int, std::vector<Unit>> freed;
  for (const Range& layers : config_.stages) {
    std::int64_t needed = 0;
    for (const Unit& unit : HomelessUnits(layers)) needed += BytesOf(unit);
    for (const Unit& unit : home_.Units(layers)) {
      const std::vector<int>& copies = held_.Copies(unit);
      const auto stays = [&](int rank) { return ranks_[rank].holder.eligible; };
      if (needed <= 0 || std::ranges::count_if(copies, stays) < 2) continue;
      const int rank = *std::find_if(copies.rbegin(), copies.rend(), stays);
      Free(rank, unit);
      freed[rank].push_back(unit);
      needed -= BytesOf(unit);
    }
  }
  return freed;
}

void Custody::Free(int rank, const Unit& unit) {
  std::erase(held_.Copies(unit), rank);
  ranks_[rank].held_bytes -= BytesOf(unit);
  target_is_stale_ = true;  // The room may let a load go ahead.
}

std::string Custody::Homeless() {
  std::set<std::pair<int, int>> experts;
  std::int64_t bytes = 0;
  for (const Unit& unit : HomelessUnits({0, Count(config_.unit_bytes)})) {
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
      Free(rank, unit);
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
