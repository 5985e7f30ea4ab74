#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/attention_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

// Cuts `rows` into near-equal tiles (7 is 4 + 3: a tile of 1 would waste the multipliers) and calls
// body(first_row, height), with the height as a compile-time constant.
template <class Body>
HWY_INLINE void ForEachRowTile(int rows, const Body& body) {
  for (int first = 0, tiles = (rows + kShortTileRows - 1) / kShortTileRows; tiles > 0; --tiles) {
    const int height = (rows - first + tiles - 1) / tiles;
    if (height == 1) body(first, std::integral_constant<int, 1>());
    if (height == 2) body(first, std::integral_constant<int, 2>());
    if (height == 3) body(first, std::integral_constant<int, 3>());
    if (height == 4) body(first, std::integral_constant<int, 4>());
    if (height == 5) body(first, std::integral_constant<int, 5>());
    if (height == 6) body(first, std::integral_constant<int, 6>());
    first += height;
  }
}

// A matrix of scalars, read along either axis.
struct Strided {
  const float* data;
  std::int64_t row_stride;
  std::int64_t step_stride;
};

// out[r] += scalars[r][step] * vectors[step], in order of step, for the lanes from `lane` on.
template <int kRows, int kVectors>
HWY_NOINLINE void AddProducts(Strided scalars, const Lanes* vectors, int steps, int lane, Lanes* out) {
  Floats sums[kRows][kVectors];
  MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i / kVectors][i % kVectors] = LoadFloats(out[i / kVectors].of + lane + i % kVectors * kLanes);
  }
  for (int step = 0; step < steps; ++step, scalars.data += scalars.step_stride) {
    Floats operands[kVectors];
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) operands[v] =
        LoadFloats(vectors[step].of + lane + v * kLanes);
    MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats scalar = hn::Set(kF32, scalars.data[r * scalars.row_stride]);
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
          hn::MulAdd(operands[v], scalar, sums[r][v]);
    }
  }
  MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
    hn::StoreU(sums[i / kVectors][i % kVectors], kF32, out[i / kVectors].of + lane + i % kVectors * kLanes);
  }
}

void AddAllProducts(Strided scalars, int rows, const Lanes* vectors, int steps, int lanes, Lanes* out) {
  ForEachRowTile(rows, [&](int row, auto height) HWY_ATTR {
    constexpr int kRows = decltype(height)::value;
    const Strided tile{scalars.data + row * scalars.row_stride, scalars.row_stride, scalars.step_stride};
    int lane = 0;
    for (; lane + kLanes < lanes; lane += 2 * kLanes)
      AddProducts<kRows, 2>(tile, vectors, steps, lane, out + row);
    if (lane < lanes) AddProducts<kRows, 1>(tile, vectors, steps, lane, out + row);
  });
}

void Score(const Lanes* queries, int lanes, FloatRows keys, int count, int cols, Lanes* scores) {
  std::fill_n(scores, count, Lanes{});
  AddAllProducts({keys.data, keys.stride, 1}, count, queries, cols, lanes, scores);
}

void Weigh(const Lanes* weights, int lanes, FloatRows values, int count, int cols, Lanes* sums) {
  AddAllProducts({values.data, 1, values.stride}, cols, weights, count, lanes, sums);
}

// A hidden key gets a weight of exactly 0, so it changes no bit of any sum.
void Softmax(Lanes* scores, int count, int first_position, const Visibility& visible, float scale,
             Lanes* state) {
  for (int lane = 0; lane < kTileQueries; lane += kLanes) {
    const Ints first = hn::LoadU(kAs<std::int32_t>, visible.first + lane);
    const Ints last = hn::LoadU(kAs<std::int32_t>, visible.last + lane);
    Floats largest = hn::Set(kF32, kNoScore);
    for (int key = 0; key < count; ++key) {
      const Ints position = hn::Set(kAs<std::int32_t>, first_position + key);
      const auto hidden = hn::RebindMask(kF32, hn::Or(hn::Lt(position, first), hn::Gt(position, last)));
      const Floats scaled = LoadFloats(scores[key].of + lane) * hn::Set(kF32, scale);
      const Floats score = hn::IfThenElse(hidden, hn::Set(kF32, 2 * kNoScore), scaled);
      hn::StoreU(score, kF32, scores[key].of + lane);
      largest = hn::Max(largest, score);
    }
    Floats sum = hn::Zero(kF32);
    for (int key = 0; key < count; ++key) {
      const Floats weight = ExpNonPositive(LoadFloats(scores[key].of + lane) - largest);
      hn::StoreU(weight, kF32, scores[key].of + lane);
      sum += weight;
    }
    hn::StoreU(largest, kF32, state[kStateMax].of + lane);
    hn::StoreU(sum, kF32, state[kStateSum].of + lane);
  }
}

void Merge(const Lanes* later, int cols, Lanes* state) {
  for (int lane = 0; lane < kTileQueries; lane += kLanes) {
    const Floats own_max = LoadFloats(state[kStateMax].of + lane);
    const Floats later_max = LoadFloats(later[kStateMax].of + lane);
    const Floats largest = hn::Max(own_max, later_max);
    const Floats own_scale = ExpNonPositive(own_max - largest);
    const Floats later_scale = ExpNonPositive(later_max - largest);
    hn::StoreU(largest, kF32, state[kStateMax].of + lane);
    for (int i = kStateSum; i < kStateValues + cols; ++i) {
      const Floats own = LoadFloats(state[i].of + lane) * own_scale;
      hn::StoreU(hn::MulAdd(LoadFloats(later[i].of + lane), later_scale, own), kF32, state[i].of + lane);
    }
  }
}

AttentionKernels Table() { return {Score, Softmax, Weigh, Merge}; }

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
AttentionKernels GetAttentionKernels(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
