#pragma once

#include "ops/cuda/kernels/values.cuh"

// How a warp multiplies 32 "outputs" with 8 "rows", over a step of 32 columns. Lane 4 g + t holds
//
//   columns 8 t to 8 t + 7 of outputs 4 g to 4 g + 3,
//   the same columns of row g,
//   and the sums of those outputs for rows 2 t and 2 t + 1.
//
// That is not the order in which the tensor cores number them, but a sum does not care. It lets every operand
// come straight from global memory, 16 bytes at a time.
//
// Operands are BF16. A wider value is a sum of several, its planes: two hold 16 bits, and three all of
// fp32's.

namespace moiety::cuda {

inline constexpr int kStepCols = 32;
inline constexpr int kLaneOutputs = 4;
inline constexpr int kWarpOutputs = 32;
inline constexpr int kFragmentRows = 8;

MOIETY_DEVICE int LaneGroup() { return Lane() / 4; }    // g
MOIETY_DEVICE int LaneQuarter() { return Lane() % 4; }  // t

struct Sums {
  float of[kLaneOutputs][2] = {};
};

MOIETY_DEVICE void MultiplyAdd(const uint4 (&outputs)[kLaneOutputs], uint4 row, Sums& sums) {
  MOIETY_UNROLL
  for (int o = 0; o < kLaneOutputs; o += 2) {
    const uint4 a = outputs[o];
    const uint4 b = outputs[o + 1];
    Mma(sums.of[o][0], sums.of[o][1], sums.of[o + 1][0], sums.of[o + 1][1], {a.x, b.x, a.y, b.y},
        {row.x, row.y});
    Mma(sums.of[o][0], sums.of[o][1], sums.of[o + 1][0], sums.of[o + 1][1], {a.z, b.z, a.w, b.w},
        {row.z, row.w});
  }
}

// body(row, output, value) for each of the lane's sums. Both count from the warp's first.
template <int kFragments, class Body>
MOIETY_DEVICE void ForEachSum(const Sums (&sums)[kFragments], const Body& body) {
  MOIETY_UNROLL
  for (int j = 0; j < 2 * kFragments; ++j) {
    MOIETY_UNROLL
    for (int o = 0; o < kLaneOutputs; ++o)
      body(j / 2 * kFragmentRows + 2 * LaneQuarter() + j % 2, kLaneOutputs * LaneGroup() + o,
           sums[j / 2].of[o][j % 2]);
  }
}

// Rounds two values to BF16, and leaves what that has lost in them.
MOIETY_DEVICE std::uint32_t TakePlane(float& low, float& high) {
  const std::uint32_t pair = RoundPair(low, high);
  low -= LowOf(pair);
  high -= HighOf(pair);
  return pair;
}

// A lane's columns of an output or a row.
struct Eight {
  MOIETY_DEVICE uint4 TakePlane() {
    return {cuda::TakePlane(of[0], of[1]), cuda::TakePlane(of[2], of[3]), cuda::TakePlane(of[4], of[5]),
            cuda::TakePlane(of[6], of[7])};
  }

  float of[8];
};

}  // namespace moiety::cuda
