#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "ops/device.h"

namespace moiety {

// What a matrix is for, which decides its bits. Every token reads the dense weights: attention,
// shared experts, dense FFNs and the head.
enum class WeightRole : std::uint8_t { kDense, kRoutedExpert };

// The options that decide how a checkpoint's weights are converted as they load.
struct WeightOptions {
  // Parses the strings of the public options. Throws if one is unknown.
  static WeightOptions Parse(const std::string& dtype, const std::optional<std::string>& quantization,
                             const std::string& activation_dtype);

  // Returns the encoding that matrices of this role are quantised to, if any.
  std::optional<Encoding> QuantizationOf(WeightRole role) const;

  Precision precision = Precision::kAuto;
  // The encoding that routed experts of floats or FP8 are quantised to. Other formats stay as they are.
  std::optional<Encoding> quantization;
  bool fp8_cache = false;
  bool fp8_activations = false;  // Round the inputs of FP8 weights to FP8.
};

}  // namespace moiety
