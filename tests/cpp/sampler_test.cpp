#include "engine/worker/sampler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

namespace moiety::test {
namespace {

// Returns the tokens seen in 500 samples from the probabilities 0.1, 0.4, 0.2, 0.05 and 0.25.
std::set<TokenId> Sampled(SamplingParams params, const std::vector<TokenId>& history = {},
                          int prompt_len = 0) {
  params.seed = 7;
  Sampler sampler;
  std::set<TokenId> tokens;
  for (int position = 0; position < 500; ++position) {
    std::vector<float> logits = {0.1F, 0.4F, 0.2F, 0.05F, 0.25F};
    for (float& logit : logits) logit = std::log(logit);
    tokens.insert(sampler.Sample(logits, {params, position, prompt_len, history}).token.value());
  }
  return tokens;
}

TEST(Sampler, FiltersKeepTheRightTokens) {
  EXPECT_EQ(Sampled({}), (std::set{0, 1, 2, 3, 4}));
  EXPECT_EQ(Sampled({.temperature = 0}), std::set{1});
  EXPECT_EQ(Sampled({.temperature = 1e-38F}), std::set{1});
  EXPECT_EQ(Sampled({.top_k = 3}), (std::set{1, 2, 4}));
  EXPECT_EQ(Sampled({.top_k = 99}), (std::set{0, 1, 2, 3, 4}));
  EXPECT_EQ(Sampled({.top_p = 0.66F}), (std::set{1, 2, 4}));
  EXPECT_EQ(Sampled({.top_p = 1e-30F}), std::set{1});
  EXPECT_EQ(Sampled({.top_k = 3, .top_p = 0.75F}), (std::set{1, 4}));
  EXPECT_EQ(Sampled({.min_p = 0.2F}), (std::set{0, 1, 2, 4}));
  EXPECT_EQ(Sampled({.min_p = 1}), std::set{1});
}

TEST(Sampler, AMaskRulesOutTokensBeforeTheFilters) {
  Sampler sampler;
  const auto sampled = [&](SamplingParams params) {
    std::set<TokenId> tokens;
    for (params.seed = 0; params.seed < 200; ++*params.seed) {
      std::vector<float> logits(1000, 50);
      logits[3] = -2;
      logits[9] = logits[15] = -3;
      tokens.insert(
          sampler.Sample(logits, {params, 0, 0, {3, 9, 15}, {TokenMask{0x08, 0x82}}}).token.value());
    }
    return tokens;
  };
  EXPECT_EQ(sampled({}), (std::set{3, 9, 15}));
  EXPECT_EQ(sampled({.temperature = 0, .logit_bias = {{4, 100}}}), std::set{3});
  EXPECT_EQ(sampled({.top_k = 500}), (std::set{3, 9, 15}));
  EXPECT_EQ(sampled({.top_p = 0.7F}), (std::set{3, 9}));
  EXPECT_EQ(sampled({.temperature = 0, .repetition_penalty = 3e38F}), std::set{3});
}

TEST(Sampler, FiltersAndFrequenciesHoldOverManyBlocks) {
  std::mt19937 random(1);
  std::vector<float> logits(1301);
  // The logits are rounded to quarters, so that the filters end within ties.
  for (float& logit : logits) logit = std::round(std::normal_distribution<float>(0, 8)(random)) / 4;
  std::vector<TokenId> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](TokenId token) { return logits[token]; });

  for (SamplingParams params :
       {SamplingParams{.top_k = 4}, {.top_k = 20}, {.top_p = 0.5F}, {.top_k = 300, .top_p = 0.6F}}) {
    params.seed = 3;
    std::vector<double> mass = {0};
    for (const TokenId token : std::span(order).first(params.top_k > 0 ? params.top_k : order.size())) {
      mass.push_back(mass.back() + std::exp(logits[token]));
    }
    const auto kept = std::ranges::lower_bound(mass, params.top_p * mass.back()) - mass.begin();
    constexpr int kSamples = 3000;
    std::map<TokenId, int> counts;
    Sampler sampler;
    for (int position = 0; position < kSamples; ++position)
      ++counts[sampler.Sample(logits, {params, position}).token.value()];
    EXPECT_EQ(Count(counts), kept);
    for (const TokenId token : std::span(order).first(kept)) {
      const double expected = kSamples * std::exp(logits[token]) / mass[kept];
      EXPECT_NEAR(counts[token], expected, 4 * std::sqrt(expected));
    }
  }
}

TEST(Sampler, OnlyTheRepetitionPenaltyCountsThePrompt) {
  EXPECT_EQ(Sampled({.temperature = 0, .repetition_penalty = 2}, {1}, 1), std::set{4});
  EXPECT_EQ(Sampled({.temperature = 0, .presence_penalty = 1}, {1}, 1), std::set{1});
  EXPECT_EQ(Sampled({.temperature = 0, .presence_penalty = 0.3F}, {1, 1}), std::set{1});
  EXPECT_EQ(Sampled({.temperature = 0, .frequency_penalty = 0.3F}, {1, 1}), std::set{4});
}

TEST(Sampler, TiesGoToTheLowerTokenAndNanToNone) {
  std::vector<float> logits = {0, 3, 3};
  const Draw result = Sampler().Sample(logits, {{.temperature = 0, .logprobs = 2}});
  EXPECT_EQ(result.token, 1);
  ASSERT_EQ(result.logprobs.size(), 2U);
  EXPECT_EQ(result.logprobs[1], (Logprob{2, result.logprobs[0].logprob, 2}));
  EXPECT_NEAR(result.logprobs[0].logprob, -std::log(2 + std::exp(-3)), 1e-6);
  logits[0] = std::nanf("");
  EXPECT_EQ(Sampler().Sample(logits, {}).token, std::nullopt);
}

}  // namespace
}  // namespace moiety::test
