#pragma once

// A header that is included ahead of each kernel file, so that Highway's AVX-512 target compiles to AVX2
// through SIMDe. An intrinsic that SIMDe lacks fails to compile, with "target specific option mismatch"; it
// then needs an emulation here.

#include <hwy/base.h>
#include <immintrin.h>

#include <array>
#include <bit>
#include <cstdint>

#undef HWY_PUSH_ATTRIBUTES
#undef HWY_POP_ATTRIBUTES
#undef HWY_HAS_ATTRIBUTE
#define HWY_PUSH_ATTRIBUTES(targets)
#define HWY_POP_ATTRIBUTES
#define HWY_HAS_ATTRIBUTE(name) 0

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#undef _mm512_madd_epi16  // SIMDe 0.7.4 gives it the wrong number of arguments.

// Emulations of the intrinsics that SIMDe 0.7.4 lacks.
namespace moiety::emulated {

template <class To, class From, class Result, class Vector, class Function>
Result EachLane(const Vector& vector, const Function& function) {
  const auto lanes = std::bit_cast<std::array<From, 16>>(vector);
  std::array<To, 16> results;
  for (int i = 0; i < 16; ++i) results[i] = static_cast<To>(function(lanes[i]));
  return std::bit_cast<Result>(results);
}

template <class To, class From, class Result = __m512i, class Vector>
Result Convert(const Vector& vector) {
  return EachLane<To, From, Result>(vector, [](From lane) { return lane; });
}

// Reduces the lanes by halves, in the order of the compilers' own instruction sequences.
template <class Lane, class Vector, class Function>
Lane Reduce(const Vector& vector, const Function& function) {
  auto lanes = std::bit_cast<std::array<Lane, 16>>(vector);
  for (int half = 8; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] = function(lanes[i + half], lanes[i]);
  }
  return lanes[0];
}

inline constexpr auto kAdd = [](auto a, auto b) { return a + b; };
inline constexpr auto kMax = [](auto a, auto b) { return a > b ? a : b; };

inline __m512 WidenHalves(__m256i halves) {
  return EachLane<float, std::uint16_t, __m512>(halves, [](std::uint16_t half) { return _cvtsh_ss(half); });
}

inline __m256i NarrowToHalves(__m512 floats) {
  return EachLane<std::uint16_t, float, __m256i>(floats, [](float value) { return _cvtss_sh(value, 0); });
}

inline __m512i ShiftRight(__m512i vector, int bits) {
  return EachLane<std::int32_t, std::int32_t, __m512i>(vector,
                                                       [=](std::int32_t lane) { return lane >> bits; });
}

}  // namespace moiety::emulated

#define _mm512_cvtepi32_ps moiety::emulated::Convert<float, std::int32_t, __m512>
#define _mm512_cvtepi8_epi32 moiety::emulated::Convert<std::int32_t, std::int8_t>
#define _mm512_cvtepu8_epi32 moiety::emulated::Convert<std::int32_t, std::uint8_t>
#define _mm512_cvtepu16_epi32 moiety::emulated::Convert<std::int32_t, std::uint16_t>
#define _mm512_cvtph_ps moiety::emulated::WidenHalves
#define _mm512_cvtps_ph(floats, to_nearest) moiety::emulated::NarrowToHalves(floats)
#define _mm512_reduce_add_epi32(vector) \
  moiety::emulated::Reduce<std::uint32_t>(vector, moiety::emulated::kAdd)
#define _mm512_reduce_add_ps(vector) moiety::emulated::Reduce<float>(vector, moiety::emulated::kAdd)
#define _mm512_reduce_max_epi32(vector) moiety::emulated::Reduce<std::int32_t>(vector, moiety::emulated::kMax)
#define _mm512_reduce_max_ps(vector) moiety::emulated::Reduce<float>(vector, moiety::emulated::kMax)
#define _mm512_srai_epi32 moiety::emulated::ShiftRight
#define _mm512_kandn(a, b) static_cast<__mmask16>(~(a) & (b))
#define _mm512_kor(a, b) static_cast<__mmask16>((a) | (b))
#define _mm512_stream_ps _mm512_store_ps
