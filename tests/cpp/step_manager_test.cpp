// Tests of how steps are planned. simulator_test.cpp checks the tokens that come of them.

#include "engine/coordinator/step_manager.h"

#include <gtest/gtest.h>

#include "engine/coordinator/expert_placement_manager.h"
#include "engine/messages.h"

namespace moiety::test {
namespace {

constexpr ModelLimits kStepLimits{.max_tokens = 24, .max_sequences = 6};
constexpr int kStepPages = 12;
using Plans = std::vector<std::optional<StepPlan>>;

StepManager Running(int replicas, int stages) {
  StepManager steps(
      {{.stages = std::vector<Range>(stages), .limits = kStepLimits, .cache = {.blocks = kStepPages}},
       kStepPages * kPageTokens});
  Roles roles;
  for (int i = 0; i < replicas * stages; ++i) roles.push_back(Role{i / replicas, i % replicas});
  steps.Begin(1, roles);
  return steps;
}

void Add(StepManager& steps, RequestId id, int length) {
  steps.Add({id, std::vector(length, 5), length, SamplingParams{}});
}

void Answer(StepManager& steps, const Plans& plans) {
  for (int rank = 0; rank < Count(plans); ++rank) {
    const StepPlan plan = plans[rank].value_or(StepPlan());
    StepResult result{plan.id};
    for (const auto& request : plan.sample_requests)
      result.chunks.push_back({.draws = std::vector(request ? request->draft.size() + 1 : 0, Draw{7})});
    EXPECT_TRUE(steps.OnResult(rank, result));
  }
}

std::vector<int> Lengths(const std::optional<StepPlan>& plan) {
  std::vector<int> lengths;
  for (const Chunk& chunk : plan.value_or(StepPlan()).chunks) lengths.push_back(Count(chunk.tokens));
  return lengths;
}

TEST(StepManager, SpreadRequestsOverReplicasAndDecodeBeforePrefilling) {
  StepManager steps = Running(2, 1);
  for (const RequestId id : {1, 2}) Add(steps, id, 1);
  Add(steps, 3, 70);
  for (int step = 0; step < 2; ++step) {
    const Plans plans = steps.Plan(false);
    EXPECT_EQ(Lengths(plans.at(0)), (std::vector{1, kStepLimits.max_tokens - 1}));
    EXPECT_EQ(Lengths(plans.at(1)), std::vector{1});
    Answer(steps, plans);
    EXPECT_EQ(steps.TakeOutputs().size(), 2U);
  }
}

TEST(StepManager, DoNotHoldARequestForAReplicaThatDecodingKeepsFull) {
  constexpr ModelLimits kOneAtATime{.max_tokens = 1, .max_sequences = 6};
  StepManager steps(
      {{.stages = std::vector<Range>(1), .limits = kOneAtATime, .cache = {.blocks = kStepPages}},
       kStepPages * kPageTokens});
  steps.Begin(1, {Role{0, 0}, Role{0, 1}});
  Add(steps, 1, 2 * kPageTokens + 1);
  for (int step = 0; step <= 2 * kPageTokens; ++step) Answer(steps, steps.Plan(false));
  Add(steps, 2, 2 * kPageTokens + 1);
  EXPECT_EQ(Lengths(steps.Plan(false).at(1)), std::vector{1});
}

TEST(StepManager, KeepEveryStageBusy) {
  StepManager streams = Running(1, 3);
  StepManager prompt = Running(1, 3);
  for (RequestId id = 1; id <= 6; ++id) Add(streams, id, 1);
  Add(prompt, 1, 70);
  std::deque<Plans> in_flight;
  for (const int length : {24, 24, 22}) {
    EXPECT_EQ(Lengths(prompt.Plan(false).at(0)), std::vector{length});
    in_flight.push_back(streams.Plan(false));
  }
  for (int step = 0; step < 9; ++step, in_flight.pop_front()) {
    EXPECT_TRUE(streams.Plan(false).empty());
    EXPECT_EQ(Lengths(in_flight.front().at(0)), (std::vector{1, 1}));
    Answer(streams, in_flight.front());
    in_flight.push_back(streams.Plan(false));
  }
}

TEST(StepManager, LetAShortPromptPassALongOneInAPipeline) {
  StepManager steps = Running(1, 2);
  Add(steps, 1, 150);
  steps.Plan(false);
  Add(steps, 2, 5);
  EXPECT_EQ(Lengths(steps.Plan(false).at(0)), (std::vector{kStepLimits.max_tokens - 5, 5}));
}

TEST(StepManager, KeepNoTokensForAPromptThatHasNoRoom) {
  StepManager steps = Running(1, 1);
  Add(steps, 1, kStepPages * kPageTokens - 1);
  Answer(steps, steps.Plan(false));
  Add(steps, 2, 5);
  EXPECT_EQ(Lengths(steps.Plan(false).at(0)), std::vector{kStepLimits.max_tokens});
}

TEST(StepManager, WaitForAMaskOnlyBriefly) {
  StepManager steps = Running(1, 1);
  steps.Add(
      {.id = 1, .tokens = {5}, .prompt_len = 1, .params = SamplingParams{}, .masks = {{TokenMask{0x80}}}});
  Add(steps, 2, 1);
  Answer(steps, steps.Plan(false));
  EXPECT_TRUE(steps.Plan(false).empty());
  steps.Allow(1, {{TokenMask{0x81}}});
  const Plans both = steps.Plan(false);
  EXPECT_EQ(Lengths(both.at(0)), (std::vector{1, 1}));
  Answer(steps, both);
  steps.Tick(Seconds(0.02));
  EXPECT_EQ(Lengths(steps.Plan(false).at(0)), std::vector{1});
}

TEST(StepManager, DoNotStarveASequenceThatMustReplayADraft) {
  const CacheLayout cache{.groups = {{}, {CacheKind::kState}}, .blocks = 200, .draft_blocks = 1};
  StepManager steps(
      {.layout = {.stages = std::vector<Range>(1), .limits = {8, 3, /*max_draft=*/7}, .cache = cache},
       .max_model_len = 100,
       .adapts_drafts = false});
  steps.Begin(1, {Role{0, 0}});
  const auto allow = [&](RequestId id, const std::vector<TokenId>& draft) {
    steps.Allow(id, {std::vector(draft.size() + 1, TokenMask{0xff}), draft});
  };
  for (const RequestId id : {1, 2, 3})
    steps.Add({.id = id,
               .tokens = {5},
               .prompt_len = 1,
               .params = SamplingParams{.max_tokens = 90},
               .masks = {{TokenMask{0xff}}}});
  Answer(steps, steps.Plan(false));
  // The youngest runs alone once, and has most of a long draft accepted.
  allow(3, {7, 7, 7, 7, 1, 1, 1});
  steps.Tick(Seconds(1));
  Answer(steps, steps.Plan(false));
  steps.TakeOutputs();
  int outputs = 0;
  for (int step = 0; step < 6; ++step) {
    for (const RequestId id : {1, 2, 3}) allow(id, {7, 7, 7, 7, 1, 1, 1});
    Answer(steps, steps.Plan(false));
    outputs += static_cast<int>(std::ranges::count(steps.TakeOutputs(), 3U, &Output::id));
  }
  EXPECT_GE(outputs, 3);
}

TEST(StepManager, GiveUpOnARequestThatKeepsTakingRanksDown) {
  StepManager steps = Running(1, 1);
  Add(steps, 1, 1);
  int attempts = 0;
  for (; attempts < 100 && !steps.Plan(false).empty(); ++attempts) steps.Abandon();
  EXPECT_EQ(attempts, 16);
  EXPECT_EQ(steps.TakeOutputs().at(0).finish_reason, FinishReason::kUnavailable);
}

TEST(ExpertPlacementManager, FreesSecondCopiesForExpertsThatHaveNone) {
  Placement home({4}, 1);
  for (const ExpertShard& shard : home.Shards({0, 1}))
    home.Copies(shard) = {shard.expert / 2 * 2, shard.expert / 2 * 2 + 1};
  ExpertPlacementManager experts({{{0, 1}}, {{1}}, /*copies=*/2}, home);
  const auto load = [&](int rank) {
    const std::vector<ExpertShard> shards = experts.StartLoad(rank).value_or(std::vector<ExpertShard>());
    experts.FinishLoad(rank);
    return Count(shards);
  };
  for (int rank = 0; rank < 4; ++rank)
    experts.Arrive(rank, 0, {.eligible = true, .room = 2}, /*needs_share=*/false);
  for (int rank = 0; rank < 4; ++rank) EXPECT_EQ(load(rank), 2);
  for (const int rank : {0, 1}) experts.Lose(rank);
  EXPECT_FALSE(experts.Retire(std::array{3}));
  EXPECT_EQ(experts.UncoveredExperts(), 2);
  EXPECT_NE(experts.DescribeUnplaced(), "");
  EXPECT_FALSE(experts.MakeRoom().empty());
  EXPECT_EQ(load(2) + load(3), 2);
  EXPECT_EQ(experts.UncoveredExperts(), 0);
}

TEST(OverlapPolicy, KeepsToTheQuickerWayAndTriesNothingWithoutWaits) {
  const auto split_steps = [](int whole_us, int waiting_us, int split_us) {
    OverlapPolicy policy(Overlap::kAuto);
    int count = 0;
    for (int step = 0; step < 200; ++step) {
      const int micro_batches = policy.MicroBatches(100);
      const int warm_up_us = step == 0 ? 900 : 0;
      policy.Record(100, micro_batches, warm_up_us + (micro_batches == 1 ? whole_us : split_us), waiting_us);
      count += micro_batches - 1;
    }
    return count;
  };
  EXPECT_EQ(split_steps(1000, 10, 500), 0);
  EXPECT_EQ(split_steps(1000, 300, 1100), 5);
  EXPECT_EQ(split_steps(1000, 300, 800), 195);
}

TEST(Messages, DamagedBytesAreAnError) {
  const std::string bytes = Encode(StepPlan{{1, 2}, {Chunk{{1, 2, 3}}}, {SampleRequest{}}});
  for (std::size_t size = 0; size < bytes.size(); ++size) EXPECT_THROW(Decode(bytes.substr(0, size)), Error);
  EXPECT_THROW(Decode("\x92\x63\x90"), Error);
}

}  // namespace
}  // namespace moiety::test
