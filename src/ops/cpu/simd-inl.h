// Vector helpers shared by the kernels. Highway includes this file once per instruction set, hence the
// toggling guard.
#if defined(MOIETY_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOIETY_SIMD_INL_H
#undef MOIETY_SIMD_INL_H
#else
#define MOIETY_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "ops/cpu/isa.h"

#ifndef MOIETY_CALL_FOR
// Calls the version of `function` that was compiled for `isa`.
#if HWY_ARCH_X86
#define MOIETY_CALL_FOR(isa, function)               \
  ((isa) >= Isa::kAvx512 ? HWY_CHOOSE_AVX3(function) \
   : (isa) == Isa::kAvx2 ? HWY_CHOOSE_AVX2(function) \
                         : HWY_CHOOSE_FALLBACK(function))()
#else
#define MOIETY_CALL_FOR(isa, function) \
  ((isa) == Isa::kNeon ? HWY_CHOOSE_NEON(function) : HWY_CHOOSE_FALLBACK(function))()
#endif
// Loops over a register tile must unroll fully, or the tile lives in memory.
#define MOIETY_UNROLL _Pragma("GCC unroll 32")
#define MOIETY_KEEP_LOOP _Pragma("GCC unroll 1")
#define MOIETY_INLINE_LAMBDA HWY_ATTR __attribute__((always_inline))
#endif

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<hn::RebindToSigned<FloatTag>>;

// Tags for as many lanes of T as a vector has floats.
template <class T>
inline constexpr hn::Rebind<T, FloatTag> kAs{};
inline constexpr FloatTag kF32{};
inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(kF32));

inline constexpr int kRegisters = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON ? 32 : 16;

// Untyped lanes of 32 bits.
inline constexpr auto kWords = kAs<std::uint32_t>;
using Words = hn::Vec<hn::RebindToUnsigned<FloatTag>>;

template <class Vector>
HWY_INLINE Words AsWords(Vector vector) {
  return hn::BitCast(kWords, vector);
}
HWY_INLINE Floats AsFloats(Words words) { return hn::BitCast(kF32, words); }
HWY_INLINE Words LoadWords(const void* source) {
  return hn::LoadU(kWords, static_cast<const std::uint32_t*>(source));
}
HWY_INLINE Words BroadcastWord(const void* source) {
  std::uint32_t word = 0;
  std::memcpy(&word, source, sizeof(word));
  return hn::Set(kWords, word);
}

HWY_INLINE Floats LoadFloats(const float* source) { return hn::LoadU(kF32, source); }
HWY_INLINE Floats LoadFloats(const hwy::float16_t* source) {
  return hn::PromoteTo(kF32, hn::LoadU(kAs<hwy::float16_t>, source));
}
// Loads BF16 values as fp32.
HWY_INLINE Floats LoadFloats(const std::uint16_t* source) {
  const Ints bits = hn::PromoteTo(kAs<std::int32_t>, hn::LoadU(kAs<std::uint16_t>, source));
  return hn::BitCast(kF32, hn::ShiftLeft<16>(bits));
}

// Loads and stores of the first `count` lanes, so that the end of a row takes the same path as the rest.
template <class T>
HWY_INLINE Floats LoadSome(const T* source, int count) {
  if (HWY_LIKELY(count >= kLanes)) return LoadFloats(source);
  T padded[kLanes] = {};
  std::memcpy(padded, source, std::max(count, 0) * sizeof(T));
  return LoadFloats(padded);
}

template <class Vector, class T>
HWY_INLINE void StoreSome(Vector values, T* target, int count) {
  if (HWY_LIKELY(count >= kLanes)) return hn::StoreU(values, kAs<T>, target);
  T padded[kLanes];
  hn::StoreU(values, kAs<T>, padded);
  std::memcpy(target, padded, std::max(count, 0) * sizeof(T));
}

// Returns the largest absolute value. Compares the bits as integers, which unlike a float maximum propagates
// a NaN.
HWY_INLINE float LargestMagnitude(const float* values, int count) {
  Ints largest = hn::Zero(kAs<std::int32_t>);
  for (int i = 0; i < count; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(kAs<std::int32_t>, hn::Abs(LoadSome(values + i, count - i))));
  }
  return hn::GetLane(hn::BitCast(kF32, hn::MaxOfLanes(kAs<std::int32_t>, largest)));
}

// Returns e^x for x <= 0, within 2 ulp: exactly 1 at 0, and exactly 0 where the result would near the
// subnormals.
HWY_INLINE Floats ExpNonPositive(Floats x) {
  const Floats floor = hn::Set(kF32, -80.0F);
  const auto vanishes = hn::Lt(x, floor);
  x = hn::IfThenElse(vanishes, floor, x);
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n and leaves it in the low bits.
  const Floats shifter = hn::Set(kF32, 0x1.8p23F);
  const Floats shifted = hn::MulAdd(x, hn::Set(kF32, 1.442695041F), shifter);
  const Floats n = shifted - shifter;
  Floats r = hn::NegMulAdd(n, hn::Set(kF32, 0.693359375F), x);  // The leading bits of ln 2: exact.
  r = hn::MulAdd(n, hn::Set(kF32, 2.12194440e-4F), r);
  Floats series = hn::Set(kF32, 1.0F / 5040);
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, r, hn::Set(kF32, term));
  }
  const auto exponent = hn::BitCast(kAs<std::uint32_t>, shifted) + hn::Set(kAs<std::uint32_t>, 127);
  return hn::IfThenZeroElse(vanishes, series * hn::BitCast(kF32, hn::ShiftLeft<23>(exponent)));
}

HWY_INLINE Floats Sigmoid(Floats x) {
  const Floats one = hn::Set(kF32, 1.0F);
  const Floats small = ExpNonPositive(hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(hn::Lt(x, hn::Zero(kF32)), small, one) / (one + small);
}

}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
