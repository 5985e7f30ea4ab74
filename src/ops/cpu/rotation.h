#pragma once

#include <cmath>

#include "ops/attention.h"

// RoPE of one row, shared by the operations that rotate.

namespace moiety::cpu {

// Writes the `count` cosines of a position, then its sines.
inline void ComputeAngles(int position, const float* frequencies, int count, float scale, float* angles) {
  for (int j = 0; j < count; ++j) {
    // The product is rounded to fp32, as it was when the models were trained.
    const float angle = static_cast<float>(position) * frequencies[j];
    angles[j] = scale * std::cos(angle);
    angles[count + j] = scale * std::sin(angle);
  }
}

// Rotates the first 2 * `count` values.
inline void RotateHead(const float* angles, int count, RopeStyle style, float* values) {
  const int step = style == RopeStyle::kPairs ? 2 : 1;
  const int partner = style == RopeStyle::kPairs ? 1 : count;
  const float* sin = angles + count;
  for (int j = 0; j < count; ++j, values += step) {
    const float real = values[0];
    const float imaginary = values[partner];
    values[0] = real * angles[j] - imaginary * sin[j];
    values[partner] = imaginary * angles[j] + real * sin[j];
  }
}

}  // namespace moiety::cpu
