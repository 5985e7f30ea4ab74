// Tests of how steps and places are shared between submissions.

#include <gtest/gtest.h>

#include <map>
#include <set>

#include "engine/coordinator/step_manager.h"

namespace moiety::test {
namespace {

// One replica whose steps take a fixed time, and some more for each token and its context.
class TimedReplica {
 public:
  explicit TimedReplica(ModelLimits limits, Seconds target = Seconds(0))
      : steps_({.layout = {.stages = std::vector<Range>(1), .limits = limits, .cache = {.blocks = 4096}},
                .max_model_len = 16384,
                .prefix_caching = PrefixCaching::kEverything,
                .chunks = {target, /*least_tokens=*/8}}) {
    steps_.Begin(1, {Role{0, 0}});
  }

  // Returns the id of the first of `count` requests.
  RequestId Submit(int count, int length, int max_tokens, TokenId token = 5) {
    const RequestId first = last_id_ + 1;
    for (int i = 0; i < count; ++i) {
      steps_.Add({.id = ++last_id_,
                  .tokens = std::vector(length, token),
                  .prompt_len = length,
                  .params = SamplingParams{.max_tokens = max_tokens},
                  .submission = first});
    }
    return first;
  }

  // Runs steps until the request has ended, and returns their seconds.
  std::vector<double> RunUntil(RequestId id) {
    std::vector<double> times;
    while (!finished.contains(id) && times.size() < 10'000) times.push_back(Step());
    return times;
  }

  double Step() {
    const StepPlan plan = steps_.Plan(false).at(0).value_or(StepPlan());
    StepResult result{.id = plan.id, .step_us = 20'000};
    for (int i = 0; i < Count(plan.chunks); ++i) {
      const std::optional<SampleRequest>& request = plan.sample_requests[i];
      result.chunks.push_back({.draws = std::vector(request ? 1 : 0, Draw{7})});
      result.step_us += std::ssize(plan.chunks[i].tokens) * (1000 + plan.chunks[i].first_position / 4);
    }
    EXPECT_TRUE(steps_.OnResult(0, result));
    for (const Output& output : steps_.TakeOutputs()) {
      tokens[output.id] += Count(output.token_ids);
      if (output.finished()) finished.insert(output.id);
    }
    return static_cast<double>(result.step_us) / 1e6;
  }

  EngineStats stats() const { return steps_.stats(); }

  std::map<RequestId, int> tokens;
  std::set<RequestId> finished;

 private:
  StepManager steps_;
  RequestId last_id_ = 0;
};

constexpr ModelLimits kUsualLimits{.max_tokens = 512, .max_sequences = 8};
constexpr Seconds kTargetStep{0.3};

TEST(FairSteps, CutAPromptByTimeWhileAnotherStreamWaits) {
  TimedReplica replica(kUsualLimits, kTargetStep);
  const RequestId stream = replica.Submit(1, 1, 1000);
  replica.Step();
  const std::vector<double> times = replica.RunUntil(replica.Submit(1, 8000, 1));
  EXPECT_LT(std::ranges::max(times), 1.1 * kTargetStep.count());
  // The prompt's tokens take 16 s.
  EXPECT_LT(Count(times), 1.25 * 16 / kTargetStep.count());
  EXPECT_EQ(replica.tokens[stream], 1 + Count(times));
}

TEST(FairSteps, GuessSafelyForAPromptThatStartsDeepInItsContext) {
  TimedReplica replica(kUsualLimits, kTargetStep);
  replica.RunUntil(replica.Submit(1, 4000, 1));
  replica.RunUntil(replica.Submit(1, 900, 1, /*token=*/6));
  replica.Submit(1, 1, 1000);
  replica.Step();
  EXPECT_LT(std::ranges::max(replica.RunUntil(replica.Submit(1, 5000, 1))), 1.2 * kTargetStep.count());
}

TEST(FairSteps, KeepWholeChunksWithinOneSubmissionAndWithoutATarget) {
  TimedReplica alone(kUsualLimits, kTargetStep);
  EXPECT_EQ(alone.RunUntil(alone.Submit(1, 2048, 1)).size(), 4U);
  TimedReplica untimed(kUsualLimits);
  untimed.Submit(1, 1, 1000);
  untimed.Step();
  EXPECT_EQ(untimed.RunUntil(untimed.Submit(1, 4 * 511, 1)).size(), 4U);
}

TEST(FairSteps, LetAShortPromptPassALongOneAndDecodeBesideIt) {
  TimedReplica replica(kUsualLimits);
  const RequestId long_prompt = replica.Submit(1, 8000, 1);
  replica.Step();
  EXPECT_EQ(replica.RunUntil(replica.Submit(1, 100, 5, /*token=*/6)).size(), 5U);
  EXPECT_FALSE(replica.finished.contains(long_prompt));
}

TEST(FairSteps, DoNotComputeALongPrefixTwiceForAShortPromptsSake) {
  TimedReplica replica(kUsualLimits);
  replica.Submit(1, 4000, 1);
  replica.Submit(1, 100, 1, /*token=*/6);
  replica.RunUntil(replica.Submit(1, 4000, 1));
  EXPECT_LT(replica.stats().computed_tokens, 4100 + kUsualLimits.max_tokens);
}

TEST(FairSteps, GiveASmallSubmissionAPlaceAtOnce) {
  TimedReplica replica(kUsualLimits);
  const RequestId first = replica.Submit(256, 3, 20);
  replica.Step();
  EXPECT_EQ(replica.RunUntil(replica.Submit(1, 3, 1)).size(), 1U);
  EXPECT_EQ(replica.stats().preemptions, 1);
  replica.RunUntil(first + 255);
  for (RequestId id = first; id < first + 256; ++id) EXPECT_EQ(replica.tokens[id], 20);
}

TEST(FairSteps, SettleOnEqualSharesOfThePlaces) {
  TimedReplica replica({.max_tokens = 512, .max_sequences = 7});
  replica.Submit(20, 3, 100);
  replica.Step();
  const RequestId second = replica.Submit(20, 3, 100);
  for (int step = 0; step < 50; ++step) replica.Step();
  EXPECT_EQ(replica.stats().preemptions, 3);
  EXPECT_EQ(std::ranges::count_if(replica.tokens, [&](const auto& each) { return each.first >= second; }), 3);
}

}  // namespace
}  // namespace moiety::test
