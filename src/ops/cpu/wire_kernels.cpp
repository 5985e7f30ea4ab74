#include <hwy/cache_control.h>

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/wire_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

// Rows are often in another core's cache, from where lines come slowly unless many are asked for at once.
constexpr int kPrefetchBytes = 1024;

void Copy(const void* source, std::int64_t bytes, void* target) {
  const auto* from = static_cast<const std::uint8_t*>(source);
  auto* to = static_cast<std::uint8_t*>(target);
  std::int64_t done = 0;
#if HWY_TARGET == HWY_AVX2
  const hn::ScalableTag<std::uint8_t> tag;
  for (; done + 64 <= bytes; done += 64) {
    __builtin_prefetch(from + done + kPrefetchBytes);
    hn::StoreU(hn::LoadU(tag, from + done), tag, to + done);
    hn::StoreU(hn::LoadU(tag, from + done + 32), tag, to + done + 32);
  }
#endif
  if (done < bytes) std::memcpy(to + done, from + done, bytes - done);
}

void Stream(const void* source, std::int64_t bytes, void* target) {
  const auto* from = static_cast<const std::uint8_t*>(source);
  auto* to = static_cast<std::uint8_t*>(target);
  std::int64_t done = 0;
#if HWY_TARGET == HWY_AVX2
  constexpr std::int64_t kWorthAFence = 2048;
  if (bytes >= kWorthAFence) {
    const hn::ScalableTag<std::uint8_t> tag;
    done = -reinterpret_cast<std::intptr_t>(to) & 63;
    Copy(from, done, to);
    for (; done + 64 <= bytes; done += 64) {
      hn::Stream(hn::LoadU(tag, from + done), tag, to + done);
      hn::Stream(hn::LoadU(tag, from + done + 32), tag, to + done + 32);
    }
    hwy::FlushStream();
  }
#endif
  Copy(from + done, bytes - done, to + done);
}

struct F32 {
  using Stored = float;
  static HWY_INLINE Floats Load(const float* source, int count) { return LoadSome(source, count); }
  static HWY_INLINE Floats Round(Floats values) { return values; }
};

struct BF16 {
  using Stored = std::uint16_t;
  static HWY_INLINE Floats Load(const Stored* source, int count) { return LoadSome(source, count); }
  static HWY_INLINE auto Round(Floats values) { return RoundToBF16(values); }
};

struct F16 {
#if HWY_TARGET == HWY_AVX2
  using Stored = hwy::float16_t;
  static HWY_INLINE Floats Load(const Stored* source, int count) { return LoadSome(source, count); }
  static HWY_INLINE auto Round(Floats values) { return hn::DemoteTo(kAs<Stored>, values); }
#else
  // Highway's portable conversions truncate, and know no infinity.
  using Stored = std::uint16_t;
  static HWY_INLINE Floats Load(const Stored* source, int count) {
    float values[kLanes] = {};
    std::transform(source, source + std::min(count, kLanes), values, FromF16);
    return LoadFloats(values);
  }
  static HWY_INLINE auto Round(Floats vector) {
    float values[kLanes];
    Stored rounded[kLanes];
    hn::StoreU(vector, kF32, values);
    std::transform(values, values + kLanes, rounded, ToF16);
    return hn::LoadU(kAs<Stored>, rounded);
  }
#endif
};

// `cols` are left from `first` on.
template <class Type, int kVectors>
HWY_INLINE void SumColumns(const void* const* rows, const float* weights, int count, int first, int cols,
                           void* out) {
  using Stored = typename Type::Stored;
  Floats sums[kVectors];
  MOIETY_UNROLL for (Floats& sum : sums) sum = hn::Zero(kF32);
  for (int i = 0; i < count; ++i) {
    const Stored* row = static_cast<const Stored*>(rows[i]) + first;
    MOIETY_UNROLL for (std::size_t line = 0; line < kVectors * kLanes * sizeof(Stored); line += 64) {
      __builtin_prefetch(reinterpret_cast<const std::byte*>(row) + line + kPrefetchBytes);
    }
    const Floats weight = hn::Set(kF32, weights[i]);
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] =
        hn::MulAdd(Type::Load(row + v * kLanes, cols), weight, sums[v]);
  }
  MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
    StoreSome(Type::Round(sums[v]), static_cast<Stored*>(out) + first + v * kLanes, cols);
  }
}

template <class Type>
void WeightedSumOf(const void* const* rows, const float* weights, int count, int cols, void* out) {
  constexpr int kVectors = 8;
  int first = 0;
  for (; first + kVectors * kLanes <= cols; first += kVectors * kLanes) {
    SumColumns<Type, kVectors>(rows, weights, count, first, kLanes, out);
  }
  for (; first < cols; first += kLanes) SumColumns<Type, 1>(rows, weights, count, first, cols - first, out);
}

void WeightedSum(const void* const* rows, const float* weights, int count, DType dtype, int cols, void* out) {
  if (dtype == DType::kF32) return WeightedSumOf<F32>(rows, weights, count, cols, out);
  if (dtype == DType::kF16) return WeightedSumOf<F16>(rows, weights, count, cols, out);
  WeightedSumOf<BF16>(rows, weights, count, cols, out);
}

// To nearest, ties to even. The magnitudes are at most 448, give or take a rounding.
HWY_INLINE auto RoundToE4M3(Floats values) {
  constexpr auto kInts = kAs<std::int32_t>;
  const Floats magnitude = hn::Abs(values);
  const Ints bits = hn::BitCast(kInts, hn::Min(magnitude, hn::Set(kF32, 448.0F)));
  const Ints half_step = hn::Set(kInts, 0x7FFFF) + (hn::ShiftRight<20>(bits) & hn::Set(kInts, 1));
  const Ints normal = hn::ShiftRight<20>(bits + half_step) - hn::Set(kInts, (127 - 7) << 3);
  // Next to 2^14, floats are 2^-9 apart, as the subnormal codes are.
  const Floats shifter = hn::Set(kF32, 0x1p14F);
  const Ints subnormal = hn::BitCast(kInts, magnitude + shifter) - hn::BitCast(kInts, shifter);
  Ints code =
      hn::IfThenElse(hn::RebindMask(kInts, hn::Lt(magnitude, hn::Set(kF32, 0x1p-6F))), subnormal, normal);
  code = hn::IfThenElse(hn::RebindMask(kInts, hn::Eq(values, values)), code, hn::Set(kInts, 0x7F));
  return hn::DemoteTo(kAs<std::uint8_t>,
                      code | (hn::ShiftRight<24>(hn::BitCast(kInts, values)) & hn::Set(kInts, 0x80)));
}

template <class Type>
void QuantizeFp8Of(const void* row, int cols, bool power_of_two, std::uint8_t* codes, float* scales) {
  for (int first = 0; first < cols; first += kFp8GroupCols) {
    const auto* source = static_cast<const typename Type::Stored*>(row) + first;
    const int count = std::min(kFp8GroupCols, cols - first);
    HWY_ALIGN float values[kFp8GroupCols];
    for (int i = 0; i < count; i += kLanes) hn::Store(Type::Load(source + i, count - i), kF32, values + i);
    const float largest = std::max(LargestMagnitude(values, RoundUp(count, kLanes)), 1e-4F);
    float scale = largest * (1.0F / 448);
    if (power_of_two && std::isfinite(scale)) {
      scale = std::bit_cast<float>((std::bit_cast<std::uint32_t>(scale) + 0x7FFFFF) & 0x7F800000);
    }
    *scales++ = scale;
    const Floats gain = hn::Set(kF32, power_of_two ? 1 / scale : 448 / largest);
    for (int i = 0; i < count; i += kLanes)
      StoreSome(RoundToE4M3(LoadFloats(values + i) * gain), codes + first + i, count - i);
  }
}

void QuantizeFp8(const void* row, DType dtype, int cols, bool power_of_two, std::uint8_t* codes,
                 float* scales) {
  if (dtype == DType::kF32) return QuantizeFp8Of<F32>(row, cols, power_of_two, codes, scales);
  if (dtype == DType::kF16) return QuantizeFp8Of<F16>(row, cols, power_of_two, codes, scales);
  QuantizeFp8Of<BF16>(row, cols, power_of_two, codes, scales);
}

WireKernels Table() { return {Copy, Stream, WeightedSum, QuantizeFp8}; }

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
WireKernels GetWireKernels(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
