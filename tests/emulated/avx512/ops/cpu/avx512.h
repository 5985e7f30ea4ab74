#pragma once

// Plain C++ versions of the assembly in src/ops/cpu/avx512.h, after Intel's pseudocode.

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace moiety::emulated {

template <class Sum, class A, class B>
[[gnu::noinline]] void AddProducts(__m512i& sum, const __m512i& a, const __m512i& b, Sum (*add)(Sum, A, B)) {
  auto sums = std::bit_cast<std::array<Sum, 16>>(sum);
  const auto as = std::bit_cast<std::array<A, 64 / sizeof(A)>>(a);
  const auto bs = std::bit_cast<std::array<B, 64 / sizeof(B)>>(b);
  for (int i = 64 / sizeof(A) - 1; i >= 0; --i) {
    Sum& lane = sums[i * sizeof(A) / 4];
    lane = add(lane, as[i], bs[i]);
  }
  sum = std::bit_cast<__m512i>(sums);
}

// NOLINTBEGIN(readability-identifier-naming): named after the instructions
inline float vfmadd231ps(float sum, float a, float b) { return std::fma(a, b, sum); }
inline std::uint32_t vpdpwssd(std::uint32_t sum, std::int16_t a, std::int16_t b) { return sum + a * b; }
inline std::uint32_t vpdpbusd(std::uint32_t sum, std::uint8_t a, std::int8_t b) { return sum + a * b; }
inline float vdpbf16ps(float sum, std::uint16_t a, std::uint16_t b) {
  const auto flushed = [](float value) {
    return std::fpclassify(value) == FP_SUBNORMAL ? 0.0F * value : value;
  };
  const auto widened = [&](std::uint32_t bits) { return flushed(std::bit_cast<float>(bits << 16)); };
  return flushed(std::fma(widened(a), widened(b), flushed(sum)));
}
// NOLINTEND(readability-identifier-naming)

inline __m256i RoundToBF16(const __m512& floats) {
  std::array<std::uint16_t, 16> halves{};
  for (int i = 0; i < 16; ++i) {
    const auto bits = std::bit_cast<std::array<std::uint32_t, 16>>(floats)[i];
    const int kind = std::fpclassify(std::bit_cast<float>(bits));
    halves[i] = kind == FP_NAN         ? bits >> 16 | 0x40
                : kind == FP_SUBNORMAL ? bits >> 16 & 0x8000
                                       : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return std::bit_cast<__m256i>(halves);
}

[[gnu::noinline]] inline void LookUp(__m512i& indices, const __m512i& low, const __m512i& high) {
  using Bytes = std::array<std::uint8_t, 64>;
  const std::array table = {std::bit_cast<Bytes>(low), std::bit_cast<Bytes>(high)};
  auto bytes = std::bit_cast<Bytes>(indices);
  for (std::uint8_t& byte : bytes) byte = table[byte >> 6 & 1][byte & 63];
  indices = std::bit_cast<__m512i>(bytes);
}

}  // namespace moiety::emulated

#define MOIETY_AVX512_DOT(instruction, sum, a, b) emulated::AddProducts(sum, a, b, emulated::instruction)
#define MOIETY_AVX512_TO_BF16(halves, floats) halves = emulated::RoundToBF16(floats)
#define MOIETY_AVX512_LOOK_UP(indices, low, high) emulated::LookUp(indices, low, high)
