// Seeded random simulations of the coordinator under faults.

#include "simulator.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

namespace moiety::test {
namespace {

constexpr int kSeedsPerTest = 250;

class Simulated : public testing::TestWithParam<int> {};

TEST_P(Simulated, EveryTokenComesOnceWhateverFails) {
  Simulation::Tally tally;
  for (int seed = GetParam(); seed < GetParam() + kSeedsPerTest; ++seed) {
    ASSERT_EQ(Simulation(seed, Bug::kNone).Run(tally), "") << "seed " << seed;
  }
  // Checks that the runs reached every path that they are meant to cover.
  const std::array counts = {tally.tokens,
                             tally.failovers,
                             tally.failovers_in_recovery,
                             tally.replays,
                             tally.preemptions,
                             tally.stale_results,
                             tally.freed_shards,
                             tally.cached_tokens,
                             tally.restarts,
                             tally.frozen_starts,
                             tally.spares_called,
                             tally.dropped_slots,
                             tally.resizes,
                             tally.shrinks_in_recovery,
                             tally.failed_loads,
                             tally.refused_loads,
                             tally.checksum_errors,
                             tally.resumed_from_snapshots,
                             tally.passed_window_pages,
                             tally.accepted_tokens,
                             tally.rejected_tokens,
                             tally.replayed_inputs,
                             tally.mtp_drafts,
                             tally.restored_tokens,
                             tally.restored_with_snapshots,
                             tally.lost_items};
  EXPECT_GT(std::ranges::min(counts), kSeedsPerTest / 10) << testing::PrintToString(counts);
}

INSTANTIATE_TEST_SUITE_P(From, Simulated, testing::Range(0, 1000, kSeedsPerTest),
                         testing::PrintToStringParamName());

// The sanitizer builds run this in place of the sweep above, which takes them minutes.
TEST(Simulation, EveryTokenComesOnceForAFewSeeds) {
  Simulation::Tally tally;
  for (int seed = 1000; seed < 1030; ++seed)
    ASSERT_EQ(Simulation(seed, Bug::kNone).Run(tally), "") << "seed " << seed;
}

TEST(Simulation, FindsPlantedBugs) {
  for (const Bug bug :
       {Bug::kNoEpochCheckOnResults, Bug::kNoEpochCheckOnReports, Bug::kEarlyLoadedAck, Bug::kNoDigests,
        Bug::kStateInPlace, Bug::kWindowTooWide, Bug::kLookaheadInPlace, Bug::kRestoreIsSkipped}) {
    Simulation::Tally tally;
    int seed = 0;
    while (seed < 100 && Simulation(seed, bug).Run(tally).empty()) ++seed;
    EXPECT_LT(seed, 100) << static_cast<int>(bug);
  }
}

}  // namespace
}  // namespace moiety::test
