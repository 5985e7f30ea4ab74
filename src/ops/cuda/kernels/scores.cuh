#pragma once

#include "ops/cuda/kernels/key_tiles.cuh"

// The product of a warp's 16 queries with a tile of keys, on the tensor cores. Lane 4 g + t works on queries
// g and g + 8, its two "halves", and holds columns 2 t and 2 t + 1 of every 8 in a product.

namespace moiety::cuda {

MOIETY_DEVICE int OwnQuery(int half) { return Lane() / 4 + 8 * half; }
MOIETY_DEVICE int OwnPair() { return Lane() % 4 * 2; }

// A lane's share of a product with kCols columns, by group of 8 columns, half, and column of the lane's pair.
template <int kCols>
struct QuerySums {
  // Adds `rows` times the two 16 x 8 matrices in `matrices` to the 16 columns from `col` on.
  MOIETY_DEVICE void Add(int col, uint4 rows, uint4 matrices) {
    auto& low = of[col / 8];
    auto& high = of[col / 8 + 1];
    Mma(low[0][0], low[0][1], low[1][0], low[1][1], rows, {matrices.x, matrices.y});
    Mma(high[0][0], high[0][1], high[1][0], high[1][1], rows, {matrices.z, matrices.w});
  }

  // Adds `other` to the columns from `col` on, with rounding.
  template <int kOtherCols>
  MOIETY_DEVICE void Add(int col, const QuerySums<kOtherCols>& other) {
    MOIETY_UNROLL
    for (int i = 0; i < kOtherCols / 2; ++i)
      of[col / 8 + i / 4][i / 2 % 2][i % 2] += other.of[i / 4][i / 2 % 2][i % 2];
  }

  // Calls body(col, value) for each value of a half. `col` lacks the lane's OwnPair().
  template <class Body>
  MOIETY_DEVICE void ForEach(int half, const Body& body) {
    MOIETY_UNROLL
    for (int i = 0; i < kCols / 4; ++i) body(i / 2 * 8 + i % 2, of[i / 2][half][i % 2]);
  }

  // Returns the next plane of the 16 columns from `col` on, as the left operand of another product.
  MOIETY_DEVICE uint4 TakePlane(int col) {
    auto& low = of[col / 8];
    auto& high = of[col / 8 + 1];
    return {cuda::TakePlane(low[0][0], low[0][1]), cuda::TakePlane(low[1][0], low[1][1]),
            cuda::TakePlane(high[0][0], high[0][1]), cuda::TakePlane(high[1][0], high[1][1])};
  }

  float of[kCols / 8][2][2] = {};
};

// Returns the steps that one of `slices` warps takes of a row with `cols` columns.
MOIETY_DEVICE Range StepsOfSlice(int cols, int step_cols, int slice, int slices) {
  const int steps = CeilDiv(cols, step_cols);
  const int each = CeilDiv(steps, slices);
  return {slice * each, min(each, steps - slice * each)};
}

// Some steps of a warp's queries, in registers.
template <class Shape>
class WarpQueries {
 public:
  using Scores = QuerySums<Shape::kKeys>;

  // Loads the lane's two queries, which have `cols` columns.
  MOIETY_DEVICE WarpQueries(const float* const (&halves)[2], int cols, Range steps) : steps_(steps) {
    const int first = steps.first * kKeyStepCols + OwnPair();
    const int count = min(cols, steps.end() * kKeyStepCols) - first;
    // The loads are free of branches, so that all are in flight together.
    QuerySums<Shape::kKeySteps * kKeyStepCols> values;
    MOIETY_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float* own = halves[half] + first;
      values.ForEach(half, [&](int col, float& value) { value = col < count ? own[col] : 0.0F; });
    }
    MOIETY_UNROLL
    for (int step = 0; step < Shape::kKeySteps; ++step) {
      MOIETY_UNROLL
      for (uint4& plane : planes_[step]) plane = values.TakePlane(step * kKeyStepCols);
    }
  }

  // Adds the dot products with a tile's keys. Products of planes that are too small to matter are left out.
  MOIETY_DEVICE void Score(const std::byte* tile, int key_planes, Scores& scores) const {
    using Memory = TileMemory<Shape>;
    const std::byte* own = tile + (Lane() / 16 * 8 + Lane() % 8) * Memory::kRowBytes +
                           2 * (steps_.first * kKeyStepCols + Lane() / 8 % 2 * 8);
    MOIETY_UNROLL
    for (int key_plane = Shape::kKeyPlanes - 1; key_plane >= 0; --key_plane) {
      if (key_plane > 0 && key_plane >= key_planes) continue;
      MOIETY_UNROLL
      for (int step = 0; step < Shape::kKeySteps; ++step) {
        if (step >= steps_.count) break;
        uint4 keys[Shape::kKeys / 16];
        MOIETY_UNROLL
        for (int i = 0; i < Shape::kKeys / 16; ++i) {
          keys[i] = LoadMatrices(own + key_plane * Memory::kPlaneBytes + 16 * i * Memory::kRowBytes +
                                 2 * step * kKeyStepCols);
        }
        MOIETY_UNROLL
        for (int plane = 0; plane < Shape::kPlanes - key_plane; ++plane) {
          MOIETY_UNROLL
          for (int i = 0; i < Shape::kKeys / 16; ++i) scores.Add(16 * i, planes_[step][plane], keys[i]);
        }
      }
    }
  }

 private:
  Range steps_;
  uint4 planes_[Shape::kKeySteps][Shape::kPlanes];
};

}  // namespace moiety::cuda
