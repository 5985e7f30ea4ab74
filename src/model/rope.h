#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/config_reader.h"
#include "ops/attention.h"

namespace moiety {

// A model's rotary position embedding, with any scaling applied to its frequencies.
struct RopeConfig {
  int cols() const { return 2 * Count(frequencies); }

  RopeStyle style = RopeStyle::kHalves;
  std::vector<float> frequencies;  // One for each two rotated columns.
  float amplitude = 1;             // Multiplies cos and sin.
  float softmax_gain = 1;          // What DeepSeek's YaRN multiplies the attention scores by.
  double scaled_positions = 0;     // The context that the scaling gives; 0 without scaling.
  std::string divisors;            // If not empty, the tensor that has a divisor for each frequency.
};

// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`. Only with a `default_fraction` may
// `partial_rotary_factor` limit the rotation to the start of a head.
RopeConfig ReadRope(const ConfigReader& config, int head_cols, double default_theta,
                    std::optional<double> default_fraction = {});

// Returns the RoPE of `cols` columns, scaled as the object `scaling` of the config says, if there is one.
RopeConfig MakeRope(const ConfigReader& config, const std::optional<ConfigReader>& scaling, int cols,
                    double theta);

// Reads the base of RoPE's frequencies.
double ReadTheta(const ConfigReader& config, double fallback, std::string_view key = "rope_theta");

}  // namespace moiety
