#include "moe/balance.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <tuple>
#include <utility>

namespace moiety {
namespace {

constexpr int kWays = 16;
// A smaller difference between two ranks, as a share of the mean, is not worth any move.
constexpr double kTolerance = 0.04;

double LoadOf(ExpertLoad load, int expert) { return load.empty() ? 1 : load[expert]; }

double MeanTime(std::span<const double> busy, std::span<const Holder> holders) {
  double speed = 0;
  for (const Holder& holder : holders) speed += holder.eligible ? holder.speed : 0;
  return std::reduce(busy.begin(), busy.end()) / speed;
}

std::vector<double> BusyByRank(const LayerRoutes& routes, int slices, int ranks, ExpertLoad load) {
  std::vector<double> busy(ranks);
  for (int i = 0; i < Count(routes.ranks); ++i) {
    busy[routes.ranks[i]] += LoadOf(load, i / routes.ways / slices) / routes.ways;
  }
  return busy;
}

}  // namespace

LayerBalancer::LayerBalancer(Placement& placement, int layer, std::span<Holder> holders,
                             std::span<const std::int64_t> slice_bytes, ExpertLoad load)
    : placement_(placement),
      layer_(layer),
      holders_(holders),
      slice_bytes_(slice_bytes),
      load_(load),
      busy_(holders.size()) {
  for (const Unit& unit : placement.Units({layer, 1})) {
    for (const int rank : placement.Copies(unit)) busy_[rank] += Weight(unit);
  }
}

double LayerBalancer::Weight(const Unit& unit) const {
  return LoadOf(load_, unit.expert) / Count(placement_.Copies(unit));
}

int LayerBalancer::Busiest() const {
  int busiest = -1;
  for (int rank = 0; rank < Count(holders_); ++rank) {
    if (holders_[rank].eligible && (busiest < 0 || Time(rank) > Time(busiest))) busiest = rank;
  }
  return busiest;
}

std::vector<Unit> LayerBalancer::UnitsOn(int rank) const {
  std::vector<Unit> units = placement_.Units({layer_, 1});
  std::erase_if(units, [&](const Unit& unit) { return !placement_.Holds(rank, unit); });
  return units;
}

// An expert's slices are computed at the same time only if they are on different ranks.
int LayerBalancer::Siblings(const Unit& unit, int rank) const {
  int count = 0;
  for (int slice = 0; slice < placement_.slices(); ++slice) {
    count += placement_.Holds(rank, {layer_, unit.expert, slice}) ? 1 : 0;
  }
  return count;
}

bool LayerBalancer::SharesHost(const Unit& unit, int rank, int ignored) const {
  return std::ranges::any_of(placement_.Copies(unit), [&](int other) {
    return other != ignored && holders_[other].host == holders_[rank].host;
  });
}

bool LayerBalancer::CanMove(const Unit& unit, int from, int to) const {
  return !placement_.Holds(to, unit) && holders_[to].room >= slice_bytes_[unit.slice] &&
         (!SharesHost(unit, to, from) || SharesHost(unit, from, from));
}

void LayerBalancer::Move(const Unit& unit, int from, int to) {
  std::vector<int>& copies = placement_.Copies(unit);
  for (const int rank : copies) busy_[rank] -= Weight(unit);
  if (from < 0) {
    copies.push_back(to);
  } else if (to < 0) {
    std::erase(copies, from);
  } else {
    std::ranges::replace(copies, from, to);
  }
  for (const int rank : copies) busy_[rank] += Weight(unit);
  if (from >= 0) holders_[from].room += slice_bytes_[unit.slice];
  if (to >= 0) holders_[to].room -= slice_bytes_[unit.slice];
}

bool LayerBalancer::Replicate(const Unit& unit, int copies) {
  while (Count(placement_.Copies(unit)) < copies) {
    const double weight = LoadOf(load_, unit.expert) / (Count(placement_.Copies(unit)) + 1);
    std::optional<std::tuple<bool, double, std::int64_t, int>> best;
    for (int rank = 0; rank < Count(holders_); ++rank) {
      const Holder& holder = holders_[rank];
      if (!holder.eligible || holder.room < slice_bytes_[unit.slice] || placement_.Holds(rank, unit))
        continue;
      const std::tuple merit(SharesHost(unit, rank, -1), Time(rank, weight), -holder.room, rank);
      best = std::min(best.value_or(merit), merit);
    }
    if (!best) return false;
    Move(unit, -1, std::get<3>(*best));
  }
  return true;
}

void LayerBalancer::GiveSpares(int copies, int spares) {
  std::vector<int> wanted(placement_.experts(layer_), copies);
  const auto most = std::ranges::count_if(holders_, &Holder::eligible);
  for (int spare = 0; spare < spares; ++spare) {
    const auto heat = [&](int expert) {
      return wanted[expert] < most ? LoadOf(load_, expert) / wanted[expert] : -1;
    };
    int hottest = 0;
    for (int expert = 1; expert < Count(wanted); ++expert)
      hottest = heat(expert) > heat(hottest) ? expert : hottest;
    if (hottest < Count(wanted)) ++wanted[hottest];
  }
  const std::vector<Unit> units = placement_.Units({layer_, 1});
  for (const Unit& unit : units) {
    const std::vector<int>& holders = placement_.Copies(unit);
    while (Count(holders) > wanted[unit.expert]) Move(unit, holders.back(), -1);
  }
  for (const Unit& unit : units) Replicate(unit, wanted[unit.expert]);
}

void LayerBalancer::Fill(int rank) {
  for (;;) {
    const int from = Busiest();
    std::optional<std::pair<int, Unit>> best;
    for (const Unit& unit : UnitsOn(from)) {
      if (!CanMove(unit, from, rank) || Time(rank, Weight(unit)) >= Time(from)) continue;
      const std::pair merit(Siblings(unit, rank) - Siblings(unit, from), unit);
      best = std::min(best.value_or(merit), merit);
    }
    if (!best) return;
    Move(best->second, from, rank);
  }
}

void LayerBalancer::Swap() {
  std::vector<int> ranks;
  for (int rank = 0; rank < Count(holders_); ++rank) {
    if (holders_[rank].eligible) ranks.push_back(rank);
  }
  const double least_gain = kTolerance / 4 * MeanTime(busy_, holders_);
  // Bounded, since each swap is two loads from the checkpoint.
  for (int swap = 0; swap < 2 * Count(ranks); ++swap) {
    const int busy = Busiest();
    const int idle = std::ranges::min(ranks, {}, [&](int rank) { return Time(rank); });
    const auto movable = [&](int from, int to) {
      std::vector<Unit> units = UnitsOn(from);
      std::erase_if(units, [&](const Unit& u) {
        return !CanMove(u, from, to) || Siblings(u, to) >= Siblings(u, from);
      });
      return units;
    };
    const std::vector<Unit> colds = movable(idle, busy);
    double best = Time(busy) - least_gain;
    std::optional<std::pair<Unit, Unit>> trade;
    for (const Unit& hot : movable(busy, idle)) {
      for (const Unit& cold : colds) {
        const double shift = Weight(hot) - Weight(cold);
        const double slower = std::max(Time(busy, -shift), Time(idle, shift));
        if (slower >= best) continue;
        best = slower;
        trade = {hot, cold};
      }
    }
    if (!trade) return;
    Move(trade->first, busy, idle);
    Move(trade->second, idle, busy);
  }
}

LayerRoutes RouteLayer(const Placement& placement, int layer, std::span<const Holder> holders,
                       ExpertLoad load) {
  const int slices = placement.slices();
  LayerRoutes whole;
  std::vector<Unit> replicated;
  for (const Unit& unit : placement.Units({layer, 1})) {
    whole.ranks.push_back(placement.Copies(unit).front());
    if (placement.Copies(unit).size() > 1) replicated.push_back(unit);
  }
  if (load.empty() || replicated.empty()) return whole;

  LayerRoutes shared{kWays};
  for (const int rank : whole.ranks) shared.ranks.insert(shared.ranks.end(), kWays, rank);
  std::vector<double> busy = BusyByRank(whole, slices, Count(holders), load);
  const double tolerance = kTolerance * MeanTime(busy, holders);
  std::ranges::stable_sort(replicated, std::greater(), [&](const Unit& unit) { return load[unit.expert]; });
  const auto time = [&](int rank) { return busy[rank] / holders[rank].speed; };
  // Each move lowers the higher of two ranks, so this ends.
  bool changed = false;
  for (bool moved = true; std::exchange(moved, false);) {
    for (const Unit& unit : replicated) {
      const double weight = load[unit.expert] / kWays;
      for (std::int32_t& from :
           std::span(shared.ranks).subspan((unit.expert * slices + unit.slice) * kWays, kWays)) {
        const int to = std::ranges::min(placement.Copies(unit), {}, time);
        if (weight == 0 || time(from) - time(to) <= std::max(tolerance, 1.01 * weight / holders[to].speed))
          continue;
        busy[from] -= weight;
        busy[to] += weight;
        from = to;
        changed = moved = true;
      }
    }
  }
  return changed ? shared : whole;
}

double Imbalance(const LayerRoutes& routes, int slices, std::span<const Holder> holders, ExpertLoad load) {
  const std::vector<double> busy = BusyByRank(routes, slices, Count(holders), load);
  double longest = 0;
  for (int rank = 0; rank < Count(busy); ++rank)
    longest = std::max(longest, busy[rank] / holders[rank].speed);
  return longest > 0 ? longest / MeanTime(busy, holders) : 1;
}

}  // namespace moiety
