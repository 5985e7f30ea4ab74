// Tests of expert placement and load balancing.

#include "moe/placement.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <utility>

#include "moe/balance.h"

namespace moiety::test {
namespace {

constexpr std::int64_t kRoomy = 1'000'000;
constexpr std::int64_t kSliceBytes[] = {1, 1};

std::vector<int> Totals(const Placement& placement, int ranks) {
  std::vector<int> totals;
  for (const std::vector<ExpertShard>& shards : placement.ShardsByRank(ranks))
    totals.push_back(Count(shards));
  return totals;
}

std::vector<ExpertGroup> Singles(int ranks) {
  std::vector<ExpertGroup> groups(ranks);
  for (int rank = 0; rank < ranks; ++rank) groups[rank] = {{rank}, 1, kRoomy};
  return groups;
}

TEST(Split, CutsOnGranulesAndUnevenlyWhereItMust) {
  const auto widths = [](int size, int parts, int granule) {
    std::vector<int> counts;
    for (int part = 0, end = 0; part < parts; ++part) {
      const Range range = Split{part, parts}.Of(size, granule);
      EXPECT_EQ(range.first, std::exchange(end, range.end()));
      counts.push_back(range.count);
    }
    return counts;
  };
  EXPECT_EQ(widths(1408, 4, 128), (std::vector{384, 384, 384, 256}));
  EXPECT_EQ(widths(1536, 8, 128), (std::vector{256, 256, 256, 256, 128, 128, 128, 128}));
  EXPECT_EQ(widths(75, 3, 64), (std::vector{64, 11, 0}));
}

TEST(Placement, GivesEachExpertOneRankAndEvensOutTheTotals) {
  for (int ranks = 1; ranks <= 9; ++ranks) {
    Placement placement({0, 7, 7, 2, 7}, 1);
    ASSERT_TRUE(placement.Deal({0, 5}, Singles(ranks)));
    for (const ExpertShard& shard : placement.Shards({0, 5})) EXPECT_EQ(placement.Copies(shard).size(), 1U);
    for (const int total : Totals(placement, ranks))
      EXPECT_TRUE(total == 23 / ranks || total == 23 / ranks + 1);
  }
}

TEST(Placement, SharesFollowSpeedUntilAGroupIsFull) {
  Placement placement({20, 20}, 2);
  std::vector<ExpertGroup> groups = {{{0, 1}, 3, 20}, {{2}, 1, 9}, {{3}, 9, 8}};
  EXPECT_FALSE(placement.Deal({0, 2}, groups));
  groups[0].capacity = kRoomy;
  ASSERT_TRUE(placement.Deal({0, 2}, groups));
  EXPECT_EQ(Totals(placement, 4), (std::vector{24, 24, 16, 16}));
  EXPECT_EQ(Totals(placement.Layer(0), 4), (std::vector{12, 12, 8, 8}));
  // The first slice may be the wider, so the ranks take turns.
  EXPECT_NE(placement.Copies({0, 0, 0}), placement.Copies({0, 0, 1}));
  EXPECT_NE(placement.Copies({0, 0, 0}), placement.Copies({0, 1, 0}));
}

TEST(Balance, CopiesGoToOtherHostsAndANewRankGetsItsShare) {
  Placement placement({40}, 1);
  ASSERT_TRUE(placement.Deal({0, 1}, Singles(4)));
  std::vector<RankCapacity> capacities = {{true, 0, 1, kRoomy},
                                          {true, 0, 1, kRoomy},
                                          {true, 1, 1, kRoomy},
                                          {true, 1, 1, kRoomy},
                                          {false, 2, 1, kRoomy}};
  LayerBalancer(placement, 0, capacities, kSliceBytes).AddCopies(2, 0);
  EXPECT_EQ(Totals(placement, 5), (std::vector{20, 20, 20, 20, 0}));
  capacities[4].eligible = true;
  LayerBalancer(placement, 0, capacities, kSliceBytes).Fill(4);
  EXPECT_EQ(Totals(placement, 5), std::vector(5, 16));
  for (const ExpertShard& shard : placement.Shards({0, 1})) {
    EXPECT_NE(capacities[placement.Copies(shard).at(0)].host, capacities[placement.Copies(shard).at(1)].host);
  }
}

TEST(Balance, SparesEvenOutZipfSkewedLoad) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 40; ++trial) {
    const int experts = trial % 2 == 0 ? 64 : 256;
    std::vector<double> load(experts);
    for (int expert = 0; expert < experts; ++expert) load[expert] = 1.0 / (1 + expert);
    if (trial >= 2) std::ranges::shuffle(load, random);
    Placement placement({experts}, 1);
    ASSERT_TRUE(placement.Deal({0, 1}, Singles(8)));
    std::vector capacities(8, RankCapacity{true, 0, 1, kRoomy});
    const auto imbalance = [&] {
      return Imbalance(RouteLayer(placement, 0, capacities, load), 1, capacities, load);
    };
    EXPECT_GT(imbalance(), 1.5);

    LayerBalancer balancer(placement, 0, capacities, kSliceBytes, load);
    balancer.AddCopies(1, experts / 8);
    balancer.Swap();
    EXPECT_LE(imbalance(), 1.1) << trial;
    const std::vector<int> totals = Totals(placement, 8);
    EXPECT_EQ(std::reduce(totals.begin(), totals.end()), experts + experts / 8);
  }
}

}  // namespace
}  // namespace moiety::test
