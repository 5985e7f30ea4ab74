// Rounding weights while they load, and the rotation that goes with it.

#include <array>
#include <limits>

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/quantize_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

// Butterflies between lanes this far apart, and then between all that are further apart.
template <int kDistance = 1>
HWY_INLINE Floats RotateLanes(Floats values) {
  if constexpr (kDistance >= kLanes) {
    return values;
  } else {
    constexpr auto kInts = kAs<std::int32_t>;
    const Ints bit = hn::Iota(kInts, 0) & hn::Set(kInts, kDistance);
    const Floats partners = hn::TableLookupLanes(
        values, hn::IndicesFromVec(kF32, hn::Iota(kInts, 0) ^ hn::Set(kInts, kDistance)));
    const auto is_first = hn::RebindMask(kF32, hn::Eq(bit, hn::Zero(kInts)));
    return RotateLanes<2 * kDistance>(
        hn::MulAdd(values, hn::IfThenElse(is_first, hn::Set(kF32, 1), hn::Set(kF32, -1)), partners));
  }
}

void Rotate(float* values, int count) {
  constexpr int kVectors = kRotatedCols / kLanes;
  for (float* group = values; group < values + count; group += kRotatedCols) {
    Floats vectors[kVectors];
    for (int i = 0; i < kVectors; ++i) vectors[i] = RotateLanes(LoadFloats(group + i * kLanes));
    for (int distance = 1; distance < kVectors; distance *= 2) {
      for (int i = 0; i < kVectors; ++i) {
        if ((i & distance) != 0) continue;
        const Floats difference = vectors[i] - vectors[i + distance];
        vectors[i] += vectors[i + distance];
        vectors[i + distance] = difference;
      }
    }
    for (int i = 0; i < kVectors; ++i)
      hn::StoreU(vectors[i] * hn::Set(kF32, 0.125F), kF32, group + i * kLanes);
  }
}

HWY_INLINE float SumOf(Floats values) { return hn::GetLane(hn::SumOfLanes(kF32, values)); }
HWY_INLINE Floats Nearest(Floats values) {
  return values + hn::Set(kF32, kRounder) - hn::Set(kF32, kRounder);
}

HWY_INLINE void StoreCodes(Floats steps, int zero, std::uint8_t* codes) {
  hn::StoreU(hn::DemoteTo(kAs<std::uint8_t>, RoundToInts(steps) + hn::Set(kAs<std::int32_t>, zero)),
             kAs<std::uint8_t>, codes);
}

// The least BF16 with which no value exceeds `limit` steps, or one of those after it.
HWY_INLINE float CoveringScale(float largest, float limit, std::uint32_t later = 0) {
  const auto bits = std::bit_cast<std::uint32_t>(std::max(largest / limit, kLeastScale));
  return std::bit_cast<float>((bits + 0xFFFF + (later << 16)) & ~0xFFFFU);
}

// Neighbouring scales round quite differently, so the best of a few leaves a tenth less squared error. In a
// small group they differ more, and more are worth trying.
template <int kCols>
HWY_INLINE float ToInt8(const float* values, float largest, std::uint8_t* codes) {
  float scale = 0;
  float least_error = std::numeric_limits<float>::infinity();
  MOIETY_UNROLL for (std::uint32_t later = 0; later < 256 / kCols; ++later) {
    const float candidate = CoveringScale(largest, 127, later);
    Floats squares = hn::Zero(kF32);
    for (int i = 0; i < kCols; i += kLanes) {
      const Floats scaled = LoadFloats(values + i) * hn::Set(kF32, 1 / candidate);
      squares = hn::MulAdd(Nearest(scaled) - scaled, Nearest(scaled) - scaled, squares);
    }
    const float growth = candidate / CoveringScale(largest, 127);
    const float error = SumOf(squares) * growth * growth;
    scale = error < least_error ? candidate : scale;
    least_error = std::min(least_error, error);
  }
  for (int i = 0; i < kCols; i += kLanes)
    StoreCodes(LoadFloats(values + i) * hn::Set(kF32, 1 / scale), 128, codes + i);
  return scale;
}

HWY_INLINE float ToFp8(const float* values, float largest, std::uint8_t* codes) {
  const float scale = CoveringScale(largest, 448);
  for (int i = 0; i < kMaxGroupCols; i += kLanes) {
    StoreSome(RoundToE4M3(LoadFloats(values + i) * hn::Set(kF32, 1 / scale)), codes + i, kLanes);
  }
  return scale;
}

// The extreme value goes to the long end of -8..7, whatever its sign. Of a few places for it, the one wins
// that leaves the least squared error once the scale has been fitted to its steps.
template <int kCols>
HWY_INLINE float ToInt4(const float* values, float largest, std::uint8_t* codes) {
  const auto steps_of = [&](int i, float gain) HWY_ATTR {
    return Nearest(
        hn::Clamp(LoadFloats(values + i) * hn::Set(kF32, gain), hn::Set(kF32, -8), hn::Set(kF32, 7)));
  };
  Floats highest = hn::Zero(kF32);
  for (int i = 0; i < kCols; i += kLanes) highest = hn::Max(highest, LoadFloats(values + i));
  const float sign = hn::GetLane(hn::MaxOfLanes(kF32, highest)) == largest ? 1 : -1;
  const float inverse = sign / largest;
  float best_fit = 0;
  float scale = 0;
  MOIETY_UNROLL for (const float place : std::array{-7.4F, -7.9F, -8.4F, -9.0F}) {
    Floats products = hn::Zero(kF32);
    Floats squares = hn::Zero(kF32);
    for (int i = 0; i < kCols; i += kLanes) {
      const Floats steps = steps_of(i, place * inverse);
      products = hn::MulAdd(steps, LoadFloats(values + i), products);
      squares = hn::MulAdd(steps, steps, squares);
    }
    const float fitted = SumOf(products) / SumOf(squares);
    const float fit = fitted * inverse * (SumOf(products) * inverse);
    scale = fit > best_fit ? fitted : scale;
    best_fit = std::max(best_fit, fit);
  }
  // The fit shrinks every weight a little, and over many layers that tells more than the noise. So the scale
  // that is stored is the one that keeps the group's product with itself.
  Floats products = hn::Zero(kF32);
  Floats squares = hn::Zero(kF32);
  for (int i = 0; i < kCols; i += kLanes) {
    const Floats steps = steps_of(i, 1 / scale);
    const Floats share = LoadFloats(values + i) * hn::Set(kF32, inverse);
    StoreCodes(steps, 8, codes + i);
    products = hn::MulAdd(steps, share, products);
    squares = hn::MulAdd(share, share, squares);
  }
  return FromBF16(ToBF16(SumOf(squares) / SumOf(products) / inverse));
}

template <int kCols, float (*kRound)(const float*, float, std::uint8_t*)>
void QuantizeGroups(const float* source, const MatrixLayout& layout, std::byte* codes, float* scales) {
  for (int first = 0; first < layout.cols; first += kMaxGroupCols) {
    const int count = std::min(kMaxGroupCols, layout.cols - first);
    const int padded = std::min(kMaxGroupCols, layout.padded_cols() - first);
    HWY_ALIGN float values[kMaxGroupCols];
    std::uint8_t rounded[kMaxGroupCols] = {};
    WidenFrom<F32>(source + first, count, values);
    std::fill(values + count, std::end(values), 0.0F);
    if (layout.rotated) Rotate(values, padded);
    for (int i = 0; i < padded; i += kCols) {
      // A group of zeros gets a scale of 0, and one that is not finite a NaN.
      const float largest = LargestMagnitude(values + i, kCols);
      *scales++ = std::isfinite(largest) && largest > kLeastScale ? kRound(values + i, largest, rounded + i)
                                                                  : largest * 0;
    }
    for (int i = 0; i < padded; i += kMinGroupCols)
      std::memcpy(codes + first + i, rounded + i, kMinGroupCols);
  }
}

void Quantize(const float* values, const MatrixLayout& layout, std::byte* codes, float* scales) {
  const bool fine = layout.group_cols == kMinGroupCols;
  const auto int8 = fine ? QuantizeGroups<kMinGroupCols, ToInt8<kMinGroupCols>>
                         : QuantizeGroups<kRotatedCols, ToInt8<kRotatedCols>>;
  const auto int4 = fine ? QuantizeGroups<kMinGroupCols, ToInt4<kMinGroupCols>>
                         : QuantizeGroups<kRotatedCols, ToInt4<kRotatedCols>>;
  const auto quantize = layout.encoding == Encoding::kFp8    ? QuantizeGroups<kMaxGroupCols, ToFp8>
                        : layout.encoding == Encoding::kInt8 ? int8
                                                             : int4;
  quantize(values, layout, codes, scales);
}

QuantizeKernels Table() { return {Rotate, Quantize}; }

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
QuantizeKernels GetQuantizeKernels(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
