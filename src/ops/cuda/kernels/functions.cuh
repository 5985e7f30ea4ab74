#pragma once

#include "ops/attention.h"
#include "ops/cuda/kernels/values.cuh"

// The arithmetic that the row-wise, routing, recurrent and stream kernels share.

namespace moiety::cuda {

MOIETY_DEVICE float Sigmoid(float x) { return 1 / (1 + expf(-x)); }
MOIETY_DEVICE float Softplus(float x) { return fmaxf(x, 0.0F) + log1pf(expf(-fabsf(x))); }

// Returns an RMSNorm's factor, from the sum of the squares of `count` values.
MOIETY_DEVICE float InverseRms(float squares, int count, float epsilon) {
  return 1 / sqrtf(squares / static_cast<float>(count) + epsilon);
}

// Applies RoPE to pair j of a head's `count` pairs.
MOIETY_DEVICE void RotatePair(float* head, RopeStyle style, int count, int j, float cos, float sin) {
  float* first = head + (style == RopeStyle::kPairs ? 2 * j : j);
  float* second = first + (style == RopeStyle::kPairs ? 1 : count);
  const float real = *first;
  const float imaginary = *second;
  *first = real * cos - imaginary * sin;
  *second = imaginary * cos + real * sin;
}

}  // namespace moiety::cuda
