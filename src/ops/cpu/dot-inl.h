// The primitives that Highway lacks: dot products within a 32-bit lane, and a table of 128 bytes. They are
// assembly, which needs no further compiler target, and keeps GCC from gathering the products first and
// spilling the sums.
#if defined(MOIETY_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOIETY_DOT_INL_H
#undef MOIETY_DOT_INL_H
#else
#define MOIETY_DOT_INL_H
#endif

#include "ops/cpu/avx512.h"
#include "ops/cpu/simd-inl.h"
#include "ops/cpu/staging.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {

// Whether the dot product of bytes takes signed weights. Otherwise they are unsigned.
inline constexpr bool kHasSignedDot = HWY_TARGET == HWY_NEON;

// sum += the products of the values in each lane.
template <InputType kType>
HWY_INLINE Words AddDot(Words weights, Words x, Words sum);

template <>
HWY_INLINE Words AddDot<InputType::kF32>(Words weights, Words x, Words sum) {
#if HWY_TARGET == HWY_AVX3
  MOIETY_AVX512_DOT(vfmadd231ps, sum.raw, weights.raw, x.raw);
  return sum;
#elif HWY_TARGET == HWY_AVX2
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(weights.raw), "v"(x.raw));
  return sum;
#else
  return AsWords(hn::MulAdd(AsFloats(weights), AsFloats(x), AsFloats(sum)));
#endif
}

#if HWY_TARGET == HWY_AVX3

template <>
HWY_INLINE Words AddDot<InputType::kBF16>(Words weights, Words x, Words sum) {
  MOIETY_AVX512_DOT(vdpbf16ps, sum.raw, weights.raw, x.raw);
  return sum;
}

template <>
HWY_INLINE Words AddDot<InputType::kInt16>(Words weights, Words x, Words sum) {
  MOIETY_AVX512_DOT(vpdpwssd, sum.raw, weights.raw, x.raw);
  return sum;
}

template <>
HWY_INLINE Words AddDot<InputType::kInt8>(Words weights, Words x, Words sum) {
  MOIETY_AVX512_DOT(vpdpbusd, sum.raw, weights.raw, x.raw);
  return sum;
}

// Rounds to nearest, ties to even, and flushes subnormals as the dot product would.
HWY_INLINE void StoreAsBF16(Floats values, std::uint16_t* target) {
  auto halves = hn::Zero(kAs<std::uint16_t>);
  MOIETY_AVX512_TO_BF16(halves.raw, values.raw);
  hn::StoreU(halves, kAs<std::uint16_t>, target);
}

// Returns table[byte & 127] for each byte of `indices`.
HWY_INLINE Words LookUp128(const std::uint8_t* table, Words indices) {
  const Words low = LoadWords(table);
  const Words high = LoadWords(table + 64);
  MOIETY_AVX512_LOOK_UP(indices.raw, low.raw, high.raw);
  return indices;
}

#elif HWY_TARGET == HWY_AVX2

template <>
HWY_INLINE Words AddDot<InputType::kInt16>(Words weights, Words x, Words sum) {
  __m256i product;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
      : "+x"(sum.raw), "=&x"(product)
      : "x"(weights.raw), "x"(x.raw));
  return sum;
}

// The sum of each two products saturates at 16 bits, so weights and inputs must be small enough together.
template <>
HWY_INLINE Words AddDot<InputType::kInt8>(Words weights, Words x, Words sum) {
  alignas(32) static constexpr std::int16_t kOnes[16] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
  __m256i product;
  asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
      : "+x"(sum.raw), "=&x"(product)
      : "x"(weights.raw), "x"(x.raw), "xm"(*reinterpret_cast<const __m256i*>(kOnes)));
  return sum;
}

// The 16-bit sums wrap around, which is harmless as long as their final values fit.
template <>
HWY_INLINE Words AddDot<InputType::kInt8InHalves>(Words weights, Words x, Words sum) {
  __m256i product;
  asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
      : "+x"(sum.raw), "=&x"(product)
      : "x"(weights.raw), "x"(x.raw));
  return sum;
}

#elif HWY_TARGET == HWY_NEON

template <>
HWY_INLINE Words AddDot<InputType::kInt16>(Words weights, Words x, Words sum) {
  const int16x8_t a = vreinterpretq_s16_u32(weights.raw);
  const int16x8_t b = vreinterpretq_s16_u32(x.raw);
  const int32x4_t pairs = vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
  return sum + Words(vreinterpretq_u32_s32(pairs));
}

template <>
HWY_INLINE Words AddDot<InputType::kInt8>(Words weights, Words x, Words sum) {
  asm(".arch armv8.2-a+dotprod+crypto\n\tsdot %0.4s, %1.16b, %2.16b"
      : "+w"(sum.raw)
      : "w"(weights.raw), "w"(x.raw));
  return sum;
}

#endif

// Converts a sum from AddDot to fp32.
template <InputType kType>
HWY_INLINE Floats FinishDot(Words sum) {
#if HWY_TARGET == HWY_AVX2
  if constexpr (kType == InputType::kInt8InHalves) sum.raw = _mm256_madd_epi16(sum.raw, _mm256_set1_epi16(1));
#endif
  if constexpr (IsInteger(kType)) return hn::ConvertTo(kF32, hn::BitCast(kAs<std::int32_t>, sum));
  return AsFloats(sum);
}

}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
