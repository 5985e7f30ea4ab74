#include "model/rope.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "base/arithmetic.h"

namespace moiety {
namespace {

// Returns positions per radian. This function and ApplyYarn's blend round in fp32 at the same steps as the
// models' own code: a frequency's last bit is a visible angle after a few hundred positions.
float Period(double theta, int index, int cols) {
  return std::pow(static_cast<float>(theta), static_cast<float>(2 * index) / static_cast<float>(cols));
}

constexpr IntRange kLengths{1, std::numeric_limits<int>::max()};

// Returns the context that the model had before its rotary embedding was scaled.
int ReadTrainedLength(const ConfigReader& config, const ConfigReader& scaling) {
  constexpr std::string_view kKey = "original_max_position_embeddings";
  return scaling.Int(kKey, kLengths,
                     config.Int(kKey, kLengths, config.Int("max_position_embeddings", kLengths)));
}

// YaRN slows the low frequencies by `factor`, keeps the high ones, and blends those in between.
void ApplyYarn(const ConfigReader& config, const ConfigReader& yarn, double theta, RopeConfig& rope) {
  const int length = config.Int("max_position_embeddings", kLengths);
  const int trained_length = ReadTrainedLength(config, yarn);
  const double factor = yarn.Positive("factor", static_cast<double>(length) / trained_length);

  const int cols = rope.cols();
  // The index of the frequency that makes this many turns over the trained length.
  const auto index_of = [&](double turns) {
    return cols * std::log(trained_length / (2 * std::numbers::pi * turns)) / (2 * std::log(theta));
  };
  double low = index_of(yarn.Positive("beta_fast", 32));
  double high = index_of(yarn.Positive("beta_slow", 1));
  if (yarn.Bool("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, cols - 1.0);
  if (low == high) high += 0.001;
  for (int j = 0; j < cols / 2; ++j) {
    const float kept =
        1 - std::clamp(static_cast<float>(j - low) / static_cast<float>(high - low), 0.0F, 1.0F);
    const float slowed = 1 / (static_cast<float>(factor) * Period(theta, j, cols));
    rope.frequencies[j] = slowed * (1 - kept) + rope.frequencies[j] * kept;
  }

  const auto gain = [&](double strength) { return factor <= 1 ? 1 : 1 + 0.1 * strength * std::log(factor); };
  const double all_cols = gain(yarn.Number("mscale_all_dim", 0));
  rope.amplitude =
      static_cast<float>(yarn.Positive("attention_factor", gain(yarn.Number("mscale", 1)) / all_cols));
  rope.softmax_gain = static_cast<float>(all_cols * all_cols);
}

}  // namespace

double ReadTheta(const ConfigReader& config, double fallback, std::string_view key) {
  const double theta = config.Number(key, fallback);
  if (theta <= 1) config.Reject(key, "it must be above 1");
  return theta;
}

RopeConfig ReadRope(const ConfigReader& config, int head_cols, double default_theta,
                    std::optional<double> default_fraction) {
  const std::optional<ConfigReader> parameters = config.Object("rope_parameters");
  std::optional<ConfigReader> scaling = config.Object("rope_scaling");
  if (!scaling) scaling = parameters;

  double theta = ReadTheta(config, default_theta);
  double fraction = default_fraction.value_or(1);
  for (const std::optional<ConfigReader>& settings : {std::optional(config), parameters, scaling}) {
    if (!settings) continue;
    theta = ReadTheta(*settings, theta);
    constexpr std::string_view kFraction = "partial_rotary_factor";
    fraction = settings->Positive(kFraction, fraction);
    if (fraction != 1 && !default_fraction)
      settings->Reject(kFraction, "this model type rotates whole heads");
    if (fraction > 1) settings->Reject(kFraction, "it must be at most 1");
  }
  const auto cols = static_cast<int>(head_cols * fraction);
  if (cols == 0 || cols % 2 != 0)
    config.Reject("partial_rotary_factor", "it must leave an even number of a head's columns");
  return MakeRope(config, scaling, cols, theta);
}

RopeConfig MakeRope(const ConfigReader& config, const std::optional<ConfigReader>& scaling, int cols,
                    double theta) {
  RopeConfig rope;
  for (int j = 0; j < cols / 2; ++j) rope.frequencies.push_back(1 / Period(theta, j, cols));
  if (!scaling) return rope;
  const auto type =
      scaling->Choice(scaling->Spelling({"rope_type", "type"}), {"default", "linear", "yarn"}, "default");
  if (type == "yarn") ApplyYarn(config, *scaling, theta, rope);
  if (type == "linear") {
    for (float& frequency : rope.frequencies) frequency /= static_cast<float>(scaling->Positive("factor"));
  }
  if (type != "default")
    rope.scaled_positions = ReadTrainedLength(config, *scaling) * scaling->Positive("factor", 1);
  return rope;
}

}  // namespace moiety
