#pragma once

#include "ops/cuda/kernels/values.cuh"

// The tensor-core fragments with which a warp multiplies 32 "outputs" (weight rows) with 8 "rows"
// (inputs), over a step of 32 columns. Lane 4 g + t holds
//
//   columns 8 t to 8 t + 7 of outputs 4 g to 4 g + 3,
//   the same columns of row g,
//   and the sums of those outputs for rows 2 t and 2 t + 1.
//
// The tensor cores number the elements differently, which does not matter to a sum. This layout lets a lane
// load every operand 16 bytes at a time.
//
// Operands are BF16. A wider value is a sum of several BF16 terms, its planes: two hold 16 bits of precision,
// and three hold all of fp32's.

namespace moiety::cuda {

inline constexpr int kStepCols = 32;
inline constexpr int kLaneOutputs = 4;
inline constexpr int kWarpOutputs = 32;
inline constexpr int kFragmentRows = 8;

MOIETY_DEVICE int LaneGroup() { return Lane() / 4; }    // g
MOIETY_DEVICE int LaneQuarter() { return Lane() % 4; }  // t

// A lane's accumulators for one fragment: four outputs by two rows.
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

// Calls body(row, output, value) for each of the lane's sums. `row` and `output` count from the warp's first.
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

// Returns two values rounded to a BF16 pair, and leaves the rounding errors in `low` and `high`.
MOIETY_DEVICE std::uint32_t TakePlane(float& low, float& high) {
  const std::uint32_t pair = RoundPair(low, high);
  low -= LowOf(pair);
  high -= HighOf(pair);
  return pair;
}

// A lane's eight columns of an output or a row, in fp32.
struct Eight {
  MOIETY_DEVICE uint4 TakePlane() {
    return {cuda::TakePlane(of[0], of[1]), cuda::TakePlane(of[2], of[3]), cuda::TakePlane(of[4], of[5]),
            cuda::TakePlane(of[6], of[7])};
  }

  float of[8];
};

}  // namespace moiety::cuda
