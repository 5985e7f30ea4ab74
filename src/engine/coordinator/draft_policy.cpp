#include "engine/coordinator/draft_policy.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "base/arithmetic.h"

namespace moiety {
namespace {

// What is taken off each token's chance, so that errors in the estimates do not turn a slim gain into a loss.
constexpr double kCaution = 0.03;
// The variance of the difference between two equal steps' times, and the most that one step may surprise by.
// Both are of base-2 logarithms.
constexpr double kTimingVariance = 0.04;
constexpr double kLargestError = 0.5;
// The rate, per step, at which measurements are forgotten. A length that once seemed costly is so tried
// again.
constexpr double kForgetting = 0.0005;

// Returns how much of an octave lies below this many positions.
double PartOf(int octave, int positions) { return std::clamp(std::log2(positions) - octave, 0.0, 1.0); }

}  // namespace

double DraftPolicy::Cost(int positions) const {
  double log_time = 0;
  for (int octave = 0; octave < kOctaves && positions > 1 << octave; ++octave)
    log_time += growth_[octave].exponent * PartOf(octave, positions);
  return std::exp2(log_time) * std::max(1.0, 1.0 * positions / (1 << kOctaves));
}

// The best drafts of any total length are the likeliest tokens, since an offer's chances only fall.
std::vector<int> DraftPolicy::ChooseLengths(std::span<const Offer> offers, int positions,
                                            std::vector<int> spare) const {
  std::vector<std::pair<double, int>> tokens;  // The chance, and the offer.
  for (int offer = 0; offer < Count(offers); ++offer) {
    for (const double chance : offers[offer].chances) tokens.emplace_back(chance, offer);
  }
  if (tokens.empty()) return std::vector<int>(offers.size());
  std::ranges::sort(tokens, std::greater());
  std::erase_if(tokens, [&](const auto& token) { return spare[offers[token.second].replica]-- <= 0; });

  int best = 0;
  double best_speed = positions / Cost(positions);
  double expected = positions;
  for (int count = 1; count <= Count(tokens); ++count) {
    expected += tokens[count - 1].first - kCaution;
    if (const double speed = expected / Cost(positions + count); speed > best_speed) {
      best = count;
      best_speed = speed;
    }
  }
  std::vector<int> lengths(offers.size());
  for (const auto& [chance, offer] : std::span(tokens).first(best)) ++lengths[offer];
  return lengths;
}

std::vector<int> DraftPolicy::FullLengths(std::span<const Offer> offers, std::vector<int> spare) {
  std::vector<int> lengths;
  for (const Offer& offer : offers)
    spare[offer.replica] -= lengths.emplace_back(std::min(Count(offer.chances), spare[offer.replica]));
  return lengths;
}

// A step's time drifts with the context and the machine's load. So only the ratio of two successive steps is
// used, and only if they differ by their drafts alone. It updates the octaves between them as a Kalman filter
// does.
void DraftPolicy::Record(int positions, int draft_tokens, std::int64_t step_us) {
  for (Growth& growth : growth_) {
    growth.exponent = std::lerp(growth.exponent, Growth::kUsualExponent, kForgetting);
    growth.variance = std::lerp(growth.variance, Growth::kUsualVariance, 2 * kForgetting);
  }
  const TimedStep step{positions, positions + draft_tokens, std::log2(std::max<std::int64_t>(step_us, 1))};
  const std::optional<TimedStep> before = std::exchange(last_, step);
  if (!before || before->positions != positions || before->all_positions == step.all_positions) return;

  const auto crossed = [&](int octave) {
    return PartOf(octave, step.all_positions) - PartOf(octave, before->all_positions);
  };
  const double predicted = std::log2(Cost(step.all_positions) / Cost(before->all_positions));
  const double error =
      std::clamp(step.log_time - before->log_time - predicted, -kLargestError, kLargestError);
  double variance = kTimingVariance;
  for (int octave = 0; octave < kOctaves; ++octave)
    variance += growth_[octave].variance * std::pow(crossed(octave), 2);
  for (int octave = 0; octave < kOctaves; ++octave) {
    Growth& growth = growth_[octave];
    const double gain = growth.variance * crossed(octave) / variance;
    growth.exponent = std::clamp(growth.exponent + gain * error, 0.0, 1.2);
    growth.variance *= 1 - gain * crossed(octave);
  }
}

}  // namespace moiety
