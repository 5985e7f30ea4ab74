#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

#include "base/arithmetic.h"

// Element types, their sizes, and scalar conversions to and from fp32.

namespace moiety {

enum class DType : std::uint8_t {
  kF32,
  kF16,
  kBF16,
  kF8E4M3,
  // Only in checkpoints.
  kF8E8M0,
  kI8,
  kU8,
  kI32,
  kI64,
  // Only on the wire: a row of one-byte codes, then an fp32 scale for each kScaledCols of them.
  kScaledF8,
  kScaledI8,
};

inline constexpr int kScaledCols = 128;

constexpr bool IsScaled(DType dtype) { return dtype == DType::kScaledF8 || dtype == DType::kScaledI8; }

constexpr std::int64_t SizeOf(DType dtype) {
  if (dtype == DType::kI64) return 8;
  if (dtype == DType::kF32 || dtype == DType::kI32) return 4;
  return dtype == DType::kF16 || dtype == DType::kBF16 ? 2 : 1;
}

constexpr std::int64_t RowBytes(DType dtype, int cols) {
  return IsScaled(dtype) ? RoundUp(cols, 4) + 4 * CeilDiv(cols, kScaledCols) : cols * SizeOf(dtype);
}

// Returns the type's name, as safetensors spells it.
std::string_view Name(DType dtype);

inline float FromBF16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
inline float FromF16(std::uint16_t bits) {
  // Free of branches, so that loops over it vectorise.
  const std::int32_t magnitude = bits & 0x7FFF;
  const auto small = std::bit_cast<std::int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const std::int32_t large =
      ((magnitude << 13) + ((127 - 15) << 23)) | (magnitude >= 0x7C00 ? 0x7F800000 : 0);
  const std::int32_t is_small = -static_cast<std::int32_t>(magnitude < 0x0400);
  return std::bit_cast<float>((small & is_small) | (large & ~is_small) | (bits & 0x8000U) << 16);
}
float FromF8E4M3(std::uint8_t bits);
float FromF8E8M0(std::uint8_t bits);

// ToF16 and ToBF16 round to nearest, ties to even.
std::uint16_t ToF16(float value);
inline std::uint16_t ToBF16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (value != value) return 0x7FC0;
  return static_cast<std::uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

constexpr bool IsNanF8E4M3(std::uint8_t bits) { return (bits & 0x7F) == 0x7F; }

// Converts `count` values of any type but the scaled ones to fp32. Meant for loading: kernels have their own
// conversions.
void Widen(const void* source, DType dtype, std::int64_t count, float* target);

}  // namespace moiety
