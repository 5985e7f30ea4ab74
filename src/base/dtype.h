#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace moiety {

enum class DType : std::uint8_t { kF32, kF16, kBF16, kF8E4M3, kI8 };

constexpr std::int64_t SizeOf(DType dtype) {
  return dtype == DType::kF32 ? 4 : dtype == DType::kF16 || dtype == DType::kBF16 ? 2 : 1;
}

// As safetensors spells it.
std::string_view Name(DType dtype);

inline float FromBF16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
float FromF16(std::uint16_t bits);
float FromF8E4M3(std::uint8_t bits);

// These round to nearest, ties to even.
std::uint16_t ToF16(float value);
inline std::uint16_t ToBF16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (value != value) return 0x7FC0;
  return static_cast<std::uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

constexpr bool IsNanF8E4M3(std::uint8_t bits) { return (bits & 0x7F) == 0x7F; }

// One element at a time: for small tensors at load. Kernels have vector forms.
void Widen(const void* source, DType dtype, std::int64_t count, float* target);

}  // namespace moiety
