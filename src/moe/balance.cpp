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

double MeanTime(std::span<const double> busy, std::span<const RankCapacity> capacities) {
  double speed = 0;
  for (const RankCapacity& capacity : capacities) speed += capacity.eligible ? capacity.speed : 0;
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

LayerBalancer::LayerBalancer(Placement& placement, int layer, std::span<RankCapacity> capacities,
                             std::span<const std::int64_t> slice_bytes, ExpertLoad load)
    : placement_(placement),
      layer_(layer),
      capacities_(capacities),
      slice_bytes_(slice_bytes),
      load_(load),
      busy_(capacities.size()) {
  for (const ExpertShard& shard : placement.Shards({layer, 1})) {
    for (const int rank : placement.Copies(shard)) busy_[rank] += Weight(shard);
  }
}

double LayerBalancer::Weight(const ExpertShard& shard) const {
  return LoadOf(load_, shard.expert) / Count(placement_.Copies(shard));
}

int LayerBalancer::Busiest() const {
  int busiest = -1;
  for (int rank = 0; rank < Count(capacities_); ++rank) {
    if (capacities_[rank].eligible && (busiest < 0 || Time(rank) > Time(busiest))) busiest = rank;
  }
  return busiest;
}

std::vector<ExpertShard> LayerBalancer::ShardsOn(int rank) const {
  std::vector<ExpertShard> shards = placement_.Shards({layer_, 1});
  std::erase_if(shards, [&](const ExpertShard& shard) { return !placement_.Holds(rank, shard); });
  return shards;
}

// Counts the slices of the shard's expert on `rank`. Slices run in parallel only on different ranks.
int LayerBalancer::Siblings(const ExpertShard& shard, int rank) const {
  int count = 0;
  for (int slice = 0; slice < placement_.slices(); ++slice) {
    count += placement_.Holds(rank, {layer_, shard.expert, slice}) ? 1 : 0;
  }
  return count;
}

bool LayerBalancer::SharesHost(const ExpertShard& shard, int rank, int ignored) const {
  return std::ranges::any_of(placement_.Copies(shard), [&](int other) {
    return other != ignored && capacities_[other].host == capacities_[rank].host;
  });
}

bool LayerBalancer::CanMove(const ExpertShard& shard, int from, int to) const {
  return !placement_.Holds(to, shard) && capacities_[to].room >= slice_bytes_[shard.slice] &&
         (!SharesHost(shard, to, from) || SharesHost(shard, from, from));
}

void LayerBalancer::Move(const ExpertShard& shard, int from, int to) {
  std::vector<int>& copies = placement_.Copies(shard);
  for (const int rank : copies) busy_[rank] -= Weight(shard);
  if (from < 0) {
    copies.push_back(to);
  } else if (to < 0) {
    std::erase(copies, from);
  } else {
    std::ranges::replace(copies, from, to);
  }
  for (const int rank : copies) busy_[rank] += Weight(shard);
  if (from >= 0) capacities_[from].room += slice_bytes_[shard.slice];
  if (to >= 0) capacities_[to].room -= slice_bytes_[shard.slice];
}

bool LayerBalancer::Replicate(const ExpertShard& shard, int copies) {
  while (Count(placement_.Copies(shard)) < copies) {
    const double weight = LoadOf(load_, shard.expert) / (Count(placement_.Copies(shard)) + 1);
    std::optional<std::tuple<bool, double, std::int64_t, int>> best;
    for (int rank = 0; rank < Count(capacities_); ++rank) {
      const RankCapacity& capacity = capacities_[rank];
      if (!capacity.eligible || capacity.room < slice_bytes_[shard.slice] || placement_.Holds(rank, shard))
        continue;
      const std::tuple merit(SharesHost(shard, rank, -1), Time(rank, weight), -capacity.room, rank);
      best = std::min(best.value_or(merit), merit);
    }
    if (!best) return false;
    Move(shard, -1, std::get<3>(*best));
  }
  return true;
}

void LayerBalancer::AddCopies(int copies, int redundant) {
  std::vector<int> wanted(placement_.experts(layer_), copies);
  const auto most = std::ranges::count_if(capacities_, &RankCapacity::eligible);
  for (int added = 0; added < redundant; ++added) {
    const auto heat = [&](int expert) {
      return wanted[expert] < most ? LoadOf(load_, expert) / wanted[expert] : -1;
    };
    int hottest = 0;
    for (int expert = 1; expert < Count(wanted); ++expert)
      hottest = heat(expert) > heat(hottest) ? expert : hottest;
    if (hottest < Count(wanted)) ++wanted[hottest];
  }
  const std::vector<ExpertShard> shards = placement_.Shards({layer_, 1});
  for (const ExpertShard& shard : shards) {
    const std::vector<int>& ranks = placement_.Copies(shard);
    while (Count(ranks) > wanted[shard.expert]) Move(shard, ranks.back(), -1);
  }
  for (const ExpertShard& shard : shards) Replicate(shard, wanted[shard.expert]);
}

void LayerBalancer::Fill(int rank) {
  for (;;) {
    const int from = Busiest();
    std::optional<std::pair<int, ExpertShard>> best;
    for (const ExpertShard& shard : ShardsOn(from)) {
      if (!CanMove(shard, from, rank) || Time(rank, Weight(shard)) >= Time(from)) continue;
      const std::pair merit(Siblings(shard, rank) - Siblings(shard, from), shard);
      best = std::min(best.value_or(merit), merit);
    }
    if (!best) return;
    Move(best->second, from, rank);
  }
}

void LayerBalancer::Swap() {
  std::vector<int> ranks;
  for (int rank = 0; rank < Count(capacities_); ++rank) {
    if (capacities_[rank].eligible) ranks.push_back(rank);
  }
  const double least_gain = kTolerance / 4 * MeanTime(busy_, capacities_);
  // Bounded, since each swap is two loads from the checkpoint.
  for (int swap = 0; swap < 2 * Count(ranks); ++swap) {
    const int busy = Busiest();
    const int idle = std::ranges::min(ranks, {}, [&](int rank) { return Time(rank); });
    const auto movable = [&](int from, int to) {
      std::vector<ExpertShard> shards = ShardsOn(from);
      std::erase_if(shards, [&](const ExpertShard& shard) {
        return !CanMove(shard, from, to) || Siblings(shard, to) >= Siblings(shard, from);
      });
      return shards;
    };
    const std::vector<ExpertShard> colds = movable(idle, busy);
    double best = Time(busy) - least_gain;
    std::optional<std::pair<ExpertShard, ExpertShard>> trade;
    for (const ExpertShard& hot : movable(busy, idle)) {
      for (const ExpertShard& cold : colds) {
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

LayerRoutes RouteLayer(const Placement& placement, int layer, std::span<const RankCapacity> capacities,
                       ExpertLoad load) {
  const int slices = placement.slices();
  LayerRoutes whole;
  std::vector<ExpertShard> replicated;
  for (const ExpertShard& shard : placement.Shards({layer, 1})) {
    whole.ranks.push_back(placement.Copies(shard).front());
    if (placement.Copies(shard).size() > 1) replicated.push_back(shard);
  }
  if (load.empty() || replicated.empty()) return whole;

  LayerRoutes shared{kWays};
  for (const int rank : whole.ranks) shared.ranks.insert(shared.ranks.end(), kWays, rank);
  std::vector<double> busy = BusyByRank(whole, slices, Count(capacities), load);
  const double tolerance = kTolerance * MeanTime(busy, capacities);
  std::ranges::stable_sort(replicated, std::greater(),
                           [&](const ExpertShard& shard) { return load[shard.expert]; });
  const auto time = [&](int rank) { return busy[rank] / capacities[rank].speed; };
  // Each move lowers the time of the busier of two ranks, so the loop ends.
  bool changed = false;
  for (bool moved = true; std::exchange(moved, false);) {
    for (const ExpertShard& shard : replicated) {
      const double weight = load[shard.expert] / kWays;
      for (std::int32_t& from :
           std::span(shared.ranks).subspan((shard.expert * slices + shard.slice) * kWays, kWays)) {
        const int to = std::ranges::min(placement.Copies(shard), {}, time);
        if (weight == 0 || time(from) - time(to) <= std::max(tolerance, 1.01 * weight / capacities[to].speed))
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

double Imbalance(const LayerRoutes& routes, int slices, std::span<const RankCapacity> capacities,
                 ExpertLoad load) {
  const std::vector<double> busy = BusyByRank(routes, slices, Count(capacities), load);
  double longest = 0;
  for (int rank = 0; rank < Count(busy); ++rank)
    longest = std::max(longest, busy[rank] / capacities[rank].speed);
  return longest > 0 ? longest / MeanTime(busy, capacities) : 1;
}

}  // namespace moiety
