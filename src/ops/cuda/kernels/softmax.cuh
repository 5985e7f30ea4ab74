#pragma once

#include "ops/cuda/kernels/scores.cuh"

// The online softmax of a warp's queries, and the merging of two softmaxes.

namespace moiety::cuda {

// The largest score of no keys. It is finite, so that differences of scores are never NaN.
inline constexpr float kLeastScore = -0x1p127F;

// A softmax's largest score, and the sum of its weights relative to that.
struct alignas(8) Normalizer {
  float largest = kLeastScore;
  float sum = 0;
};

// The factors with which two softmaxes' sums are merged. One without keys changes no bit of the other.
struct MergeFactors {
  MOIETY_DEVICE float operator()(float of_earlier, float of_later) const {
    return fmaf(of_later, later, of_earlier * earlier);
  }

  float earlier;
  float later;
};

// Merges `later` into `merged`, and returns the factors for their values.
MOIETY_DEVICE MergeFactors MergeInto(Normalizer& merged, Normalizer later) {
  const float largest = fmaxf(merged.largest, later.largest);
  const MergeFactors factors{FastExp2(merged.largest - largest), FastExp2(later.largest - largest)};
  merged = {largest, factors(merged.sum, later.sum)};
  return factors;
}

// Reduces `value` over the four lanes that share a query.
template <class Operation>
MOIETY_DEVICE float AcrossQuery(float value, Operation operation) {
  return AcrossLanes<1, 4>(value, operation);
}

// The softmax over one way, with some steps of its values, in registers. A tile in which a query sees no key
// changes none of that query's bits.
template <class Shape>
class OnlineSoftmax {
 public:
  using Scores = QuerySums<Shape::kKeys>;

  MOIETY_DEVICE explicit OnlineSoftmax(Range value_steps) : steps_(value_steps) {}

  // Turns a half's scores into weights. `seen` counts from the tile's first key.
  MOIETY_DEVICE void Weigh(int half, Range seen, float scale, Scores& scores) {
    scores.ForEach(half, [&](int, float& score) { score *= scale; });
    if (seen.first > 0 || seen.end() < Shape::kKeys) {
      scores.ForEach(half, [&](int key, float& score) {
        if (key < seen.first - OwnPair() || key >= seen.end() - OwnPair()) score = -Infinity();
      });
    }
    Normalizer& own = normalizers_[half];
    float largest = own.largest;
    scores.ForEach(half, [&](int, float score) { largest = fmaxf(largest, score); });
    largest = AcrossQuery(largest, Larger());
    if (largest != own.largest) {
      const float decay = FastExp2(own.largest - largest);
      own = {largest, own.sum * decay};
      sums_.ForEach(half, [&](int, float& sum) { sum *= decay; });
    }
    scores.ForEach(half, [&](int, float& score) { own.sum += score = FastExp2(score - largest); });
  }

  // Adds the weighted values of a tile. `values` is their first column.
  MOIETY_DEVICE void AddValues(const std::byte* values, int value_planes, Scores& weights) {
    using Memory = TileMemory<Shape>;
    uint4 planes[Shape::kKeys / 16][Shape::kPlanes];
    MOIETY_UNROLL
    for (int i = 0; i < Shape::kKeys / 16; ++i) {
      MOIETY_UNROLL
      for (uint4& plane : planes[i]) plane = weights.TakePlane(16 * i);
    }
    const std::byte* own =
        values + Lane() % 16 * Memory::kRowBytes + 2 * (steps_.first * kValueStepCols + Lane() / 16 * 8);
    MOIETY_UNROLL
    for (int value_plane = Shape::kKeyPlanes - 1; value_plane >= 0; --value_plane) {
      if (value_plane > 0 && value_plane >= value_planes) continue;
      MOIETY_UNROLL
      for (int step = 0; step < kValueSteps; ++step) {
        if (step >= steps_.count) break;
        const int col = step * kValueStepCols;
        const auto add_to = [&](auto& sums, int first) {
          MOIETY_UNROLL
          for (int i = 0; i < Shape::kKeys / 16; ++i) {
            const std::byte* at =
                own + value_plane * Memory::kPlaneBytes + 16 * i * Memory::kRowBytes + 2 * col;
            const uint4 low = LoadMatrices</*kTransposed=*/true>(at);
            const uint4 high = LoadMatrices</*kTransposed=*/true>(at + 2 * 16);
            MOIETY_UNROLL
            for (int plane = 0; plane < Shape::kPlanes - value_plane; ++plane) {
              sums.Add(first, planes[i][plane], low);
              sums.Add(first + 16, planes[i][plane], high);
            }
          }
        };
        if constexpr (Shape::kPlanes < 3) {
          add_to(sums_, col);
        } else {
          // The tensor cores truncate their sums. Over a long context, that bias would exceed fp32's
          // rounding.
          QuerySums<kValueStepCols> of_tile;
          add_to(of_tile, 0);
          sums_.Add(col, of_tile);
        }
      }
    }
  }

  // Merges a half into `merged` and the sums at `stored`, if that is not null.
  MOIETY_DEVICE void MergeHalf(int half, Normalizer& merged, float* stored) const {
    constexpr int kStepGroups = kValueStepCols / 8;
    const int groups = stored == nullptr ? 0 : steps_.count * kStepGroups;
    const int earlier_groups = merged.sum == 0 ? 0 : groups;
    const MergeFactors factors =
        MergeInto(merged, {normalizers_[half].largest, AcrossQuery(normalizers_[half].sum, Plus())});
    if (groups <= 0) return;
    auto* pairs = reinterpret_cast<uint2*>(stored + steps_.first * kValueStepCols + OwnPair());
    // The loads come before the stores, so that they do not wait for each other.
    uint2 earlier[kValueSteps * kStepGroups];
    MOIETY_UNROLL
    for (int i = 0; i < kValueSteps * kStepGroups; ++i)
      earlier[i] = i / kStepGroups * kStepGroups < earlier_groups ? pairs[4 * i] : uint2{};
    MOIETY_UNROLL
    for (int i = 0; i < kValueSteps * kStepGroups; ++i) {
      if (i / kStepGroups * kStepGroups >= groups) break;
      pairs[4 * i] = {__float_as_uint(factors(__uint_as_float(earlier[i].x), sums_.of[i][half][0])),
                      __float_as_uint(factors(__uint_as_float(earlier[i].y), sums_.of[i][half][1]))};
    }
  }

 private:
  Range steps_;
  Normalizer normalizers_[2];  // Each sum is of the lane's own weights.
  QuerySums<kValueSteps * kValueStepCols> sums_;
};

}  // namespace moiety::cuda
