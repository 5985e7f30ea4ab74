// Tests of what is proposed, and of how much of it is checked. simulator_test.cpp checks the tokens that come
// of it.

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "engine/coordinator/draft_policy.h"
#include "engine/coordinator/drafter.h"
#include "model/batch.h"

namespace moiety::test {
namespace {

TEST(SuffixIndex, AgreesWithAPlainSearchOfItsLatestTokens) {
  constexpr int kCapacity = 128;
  std::mt19937 random(0);
  SuffixIndex index(kCapacity);
  std::vector<TokenId> text;
  int matches = 0;
  for (int round = 0; round < 400; ++round) {
    std::vector<TokenId> added(random() % 9);
    for (TokenId& token : added) token = static_cast<TokenId>(random() % 13) - 1;
    if (Count(text) > 40 && round % 3 == 0) added.assign(text.end() - 40, text.end() - 25);
    index.Append(added);
    text.insert(text.end(), added.begin(), added.end());

    const int oldest = std::max(0, Count(text) - kCapacity);
    std::vector<SuffixIndex::Match> all;
    for (int next = oldest; next < Count(text); ++next) {
      int length = 0;
      while (next - length > oldest && length < SuffixIndex::kLongestMatch &&
             text.end()[-1 - length] != kNoToken && text.end()[-1 - length] == text[next - 1 - length])
        ++length;
      if (length > 0 && text[next] != kNoToken) all.push_back({next, length, text[next]});
    }
    EXPECT_EQ(index.Find(text, 0, Count(text)), all);
    const std::vector<SuffixIndex::Match> found = index.Find(text);
    for (const SuffixIndex::Match& match : found) EXPECT_EQ(std::ranges::count(all, match), 1);
    for (const SuffixIndex::Match& match : all)
      EXPECT_TRUE(match.length < 3 || std::ranges::count(found, match) == 1);
    matches += Count(found);
  }
  EXPECT_GT(matches, 2000);
}

std::vector<TokenId> Passage(TokenId first, int length) {
  std::vector<TokenId> tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// Generates the tokens one at a time. Returns the proposal after the last.
std::span<const Guess> Generate(Drafter& drafter, Sequence& sequence, std::span<const TokenId> tokens) {
  for (const TokenId token : tokens) {
    sequence.tokens.push_back(token);
    drafter.Advance(sequence, 1, {});
  }
  return drafter.Proposal(sequence);
}

TEST(Drafter, ACopyGoesOnWhereItStoppedAfterAnEdit) {
  // The token 21 is followed by 22 in the passage, and by 900 elsewhere.
  std::vector<TokenId> prompt = {21, 900};
  std::ranges::copy(Passage(0, 60), back_inserter(prompt));
  prompt.insert(prompt.end(), {21, 900});
  Sequence sequence{1, prompt, Count(prompt)};
  Drafter drafter(DraftMethod::kNgram, 8, 1000);
  Generate(drafter, sequence, Passage(0, 20));
  const std::span proposal = Generate(drafter, sequence, std::array{500, 21});
  ASSERT_GE(proposal.size(), 4U);
  for (int i = 0; i < 4; ++i) EXPECT_EQ(proposal[i].token, 22 + i);
}

TEST(Drafter, ARequestThatReformatsWhatItCopiesIsBelievedLess) {
  // Returns the mean chance of the guesses in the second half of a copy that has a token inserted at random
  // places.
  const auto believed = [](unsigned percent_inserted) {
    std::mt19937 random(0);
    Sequence sequence{1, Passage(0, 500), 500};
    Drafter drafter(DraftMethod::kNgram, 8, 2000);
    double sum = 0;
    for (TokenId token = 0; token < 400; ++token) {
      if (random() % 100 < percent_inserted) Generate(drafter, sequence, std::array{1000 + token});
      const double chance = Generate(drafter, sequence, std::array{token}).front().chance;
      sum += token < 200 ? 0 : chance;
    }
    return sum / 200;
  };
  EXPECT_NEAR(believed(3), 0.97, 0.05);
  EXPECT_NEAR(believed(70), 0.3, 0.1);
}

std::vector<double> Falling(double each, int count) {
  std::vector<double> chances(count);
  for (int i = 0; i < count; ++i) chances[i] = std::pow(each, i + 1);
  return chances;
}

// Returns a policy that has timed steps whose time is positions^exponent, with noise and on a machine that
// slows down.
DraftPolicy Timed(double exponent) {
  DraftPolicy policy;
  std::mt19937 random(0);
  for (int step = 0; step < 600; ++step) {
    const int drafts = (1 << random() % 7) - 1;
    const double noise = 1 + static_cast<double>(random() % 100) / 1000;
    policy.Record(1, drafts, std::llround(std::pow(1 + drafts, exponent) * (10'000 + 50 * step) * noise));
  }
  return policy;
}

TEST(DraftPolicy, LearnsTheCostOfPositions) {
  for (const double exponent : {0.2, 0.95}) {
    for (const int positions : {2, 8, 32})
      EXPECT_NEAR(Timed(exponent).Cost(positions) / std::pow(positions, exponent), 1, 0.1);
  }
}

TEST(DraftPolicy, TakesTheLengthThatGainsMost) {
  const auto length = [](double exponent, double chance) {
    return Timed(exponent)
        .ChooseLengths(std::array{DraftPolicy::Offer{0, Falling(chance, 31)}}, 1, {500})
        .front();
  };
  EXPECT_EQ(length(0.5, 0.995), 31);
  EXPECT_NEAR(length(0.5, 0.8), 4, 1);
  EXPECT_EQ(length(0.5, 0.3), 0);
  // Where arithmetic sets the pace, as in a full batch, not even a good draft pays.
  EXPECT_EQ(length(1, 0.9), 0);
}

TEST(DraftPolicy, SharesAReplicasSpareTokensAmongItsLikeliest) {
  const std::array<DraftPolicy::Offer, 3> offers = {
      {{0, {0.95, 0.9, 0.85}}, {0, {0.99, 0.98, 0.8}}, {1, {0.9, 0.1}}}};
  EXPECT_EQ(Timed(0.5).ChooseLengths(offers, 3, {3, 9}), (std::vector{1, 2, 1}));
  EXPECT_EQ(DraftPolicy::FullLengths(offers, {4, 9}), (std::vector{3, 1, 2}));
}

}  // namespace
}  // namespace moiety::test
