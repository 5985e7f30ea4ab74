#pragma once

#include <optional>
#include <vector>

#include "checkpoint/config_reader.h"
#include "ops/attention.h"

namespace moiety {

struct RopeConfig {
  RopeStyle style = RopeStyle::kHalves;
  std::vector<float> frequencies;  // One for each two rotated columns.
  float amplitude = 1;             // Multiplies cos and sin.
  float softmax_gain = 1;          // What DeepSeek's YaRN multiplies the attention scores by.
};

// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`.
// With a default for it, `partial_rotary_factor` says how much of a head's start is rotated.
RopeConfig ReadRope(const ConfigReader& config, int head_cols, double default_theta,
                    std::optional<double> default_fraction = {});

}  // namespace moiety
