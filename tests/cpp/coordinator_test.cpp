#include "engine/coordinator.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

#include "engine/messages.h"

namespace moiety::test {
namespace {

constexpr ModelLimits kLimits{.max_tokens = 24, .max_sequences = 5, .pages = 6};
constexpr int kMaxLength = kLimits.pages * kPageTokens;
constexpr TokenId kEnd = 0;

// A "model" whose next token depends on every earlier one, so that any wrong page shows.
TokenId NextToken(const std::vector<TokenId>& tokens) {
  std::uint32_t hash = 0;
  for (const TokenId token : tokens) hash = hash * 2654435761U + token + 1;
  return static_cast<TokenId>((hash >> 8) % 61);
}

std::vector<TokenId> Continuation(std::vector<TokenId> tokens, int max_tokens) {
  const int prompt_len = Count(tokens);
  do {
    tokens.push_back(NextToken(tokens));
  } while (tokens.back() != kEnd && Count(tokens) < std::min(kMaxLength, prompt_len + max_tokens));
  return {tokens.begin() + prompt_len, tokens.end()};
}

// Keeps tokens where a real rank keeps keys and values.
class FakeRank {
 public:
  StepResult Run(const StepPlan& plan) {
    StepResult result{plan.id};
    int tokens = 0;
    for (int i = 0; i < Count(plan.chunks); ++i) {
      const Chunk& chunk = plan.chunks[i];
      std::vector<TokenId> context;
      for (int p = 0; p < chunk.first_position + Count(chunk.tokens); ++p) {
        TokenId& slot = cache_.at(chunk.pages.at(p / kPageTokens) * kPageTokens + p % kPageTokens);
        if (p >= chunk.first_position) slot = chunk.tokens[p - chunk.first_position];
        context.push_back(slot);
      }
      ChunkResult& answer = result.chunks.emplace_back();
      if (plan.draws[i]) answer.token = NextToken(context);
      tokens += Count(chunk.tokens);
    }
    EXPECT_LE(tokens, kLimits.max_tokens);
    EXPECT_LE(Count(plan.chunks), kLimits.max_sequences);
    return result;
  }

 private:
  std::vector<TokenId> cache_ = std::vector<TokenId>(kMaxLength);
};

// Requests arrive and are cancelled at random, and ranks answer in any order.
class Simulation {
 public:
  explicit Simulation(int seed)
      : random_(seed),
        ranks_(1 + seed % 3),
        queues_(ranks_.size()),
        coordinator_({Count(ranks_),
                      kLimits,
                      kMaxLength,
                      {kEnd},
                      /*epoch=*/2,
                      /*max_steps_in_flight=*/1 + seed / 3 % 3}) {}

  std::int64_t Run() {
    for (int tick = 0; tick < 100'000 && (tick < 200 || !missing_.empty()); ++tick) {
      if (tick < 200 && Below(8) == 0) Add(tick + 1);
      if (tick < 200 && Below(8) == 0) Cancel(Below(tick + 1));
      std::vector<StepPlan> plans = coordinator_.PlanStep();
      for (int rank = 0; rank < Count(plans); ++rank) queues_[rank].push_back(Encode(plans[rank]));
      Answer(Below(Count(ranks_)));
    }
    EXPECT_TRUE(missing_.empty());
    return coordinator_.stats().preemptions;
  }

 private:
  int Below(int end) { return std::uniform_int_distribution(0, end - 1)(random_); }

  void Add(RequestId id) {
    std::vector<TokenId> prompt(1 + Below(Below(4) == 0 ? kMaxLength - 1 : 20));
    for (TokenId& token : prompt) token = Below(61);
    const int max_tokens = 1 + Below(60);
    missing_[id] = Continuation(prompt, max_tokens);
    coordinator_.Add({id, prompt, Count(prompt), SamplingParams{.max_tokens = max_tokens}});
  }

  void Cancel(RequestId id) {
    coordinator_.Cancel(id);
    missing_.erase(id);
  }

  void Answer(int rank) {
    if (queues_[rank].empty()) return;
    const StepResult result = ranks_[rank].Run(std::get<StepPlan>(Decode(queues_[rank].front())));
    queues_[rank].pop_front();
    StepResult stale{{/*epoch=*/1, result.id.number},
                     std::vector(result.chunks.size(), ChunkResult{.token = 99})};
    EXPECT_TRUE(coordinator_.OnResult(rank, std::move(stale)).empty());
    for (const Output& output : coordinator_.OnResult(rank, std::get<StepResult>(Decode(Encode(result)))))
      Check(output);
    EXPECT_TRUE(coordinator_.OnResult(rank, result).empty());
  }

  void Check(const Output& output) {
    ASSERT_TRUE(missing_.contains(output.id));
    std::vector<TokenId>& missing = missing_[output.id];
    ASSERT_EQ(output.token_ids, std::vector{missing.at(0)});
    missing.erase(missing.begin());
    ASSERT_EQ(output.finished(), missing.empty());
    if (output.finished()) missing_.erase(output.id);
  }

  std::mt19937 random_;
  std::vector<FakeRank> ranks_;
  std::vector<std::deque<std::string>> queues_;
  Coordinator coordinator_;
  std::map<RequestId, std::vector<TokenId>> missing_;
};

TEST(Coordinator, DeliversEveryTokenOnceUnderPagePressureAndCancellation) {
  std::int64_t preemptions = 0;
  for (int seed = 0; seed < 90 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    preemptions += Simulation(seed).Run();
  }
  EXPECT_GT(preemptions, 90);
}

TEST(Coordinator, SpreadsRequestsOverReplicasAndDecodesBeforePrefilling) {
  Coordinator coordinator({2, kLimits, kMaxLength, {}});
  for (const RequestId id : {1, 2}) coordinator.Add({id, {5}, 1, SamplingParams{}});
  coordinator.Add({3, std::vector<TokenId>(70, 5), 70, SamplingParams{}});
  for (int step = 0; step < 2; ++step) {
    const std::vector<StepPlan> plans = coordinator.PlanStep();
    ASSERT_EQ(plans[0].chunks.size(), 2U);
    EXPECT_EQ(Count(plans[0].chunks[0].tokens), 1);
    EXPECT_EQ(Count(plans[0].chunks[1].tokens), kLimits.max_tokens - 1);
    EXPECT_EQ(plans[1].chunks.size(), 1U);
    EXPECT_TRUE(coordinator.OnResult(0, FakeRank().Run(plans[0])).empty());
    EXPECT_EQ(coordinator.OnResult(1, FakeRank().Run(plans[1])).size(), 2U);
  }
}

TEST(Messages, DamagedBytesAreAnError) {
  const std::string bytes = Encode(StepPlan{{1, 2}, {Chunk{{1, 2, 3}}}, {Draw{}}});
  for (std::size_t size = 0; size < bytes.size(); ++size) EXPECT_THROW(Decode(bytes.substr(0, size)), Error);
  EXPECT_THROW(Decode("\x92\x63\x90"), Error);
}

}  // namespace
}  // namespace moiety::test
