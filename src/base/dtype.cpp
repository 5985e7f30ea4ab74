#include "base/dtype.h"

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

namespace moiety {
namespace {

template <class Bits, class Convert>
void WidenEach(const void* source, std::int64_t count, float* target, Convert convert) {
  for (std::int64_t i = 0; i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, static_cast<const char*>(source) + i * sizeof(Bits), sizeof(Bits));
    target[i] = convert(bits);
  }
}

}  // namespace

std::string_view Name(DType dtype) {
  constexpr std::array<std::string_view, 5> kNames = {"F32", "F16", "BF16", "F8_E4M3", "I8"};
  return kNames[static_cast<int>(dtype)];
}

float FromF16(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & 0x7FFF;
  float value = 0;
  if (magnitude < 0x0400) {
    value = static_cast<float>(magnitude) * 0x1p-24F;
  } else if (magnitude < 0x7C00) {
    value = std::bit_cast<float>((magnitude << 13) + ((127 - 15) << 23));
  } else {
    value = magnitude == 0x7C00 ? std::numeric_limits<float>::infinity() : std::nanf("");
  }
  return (bits & 0x8000) != 0 ? -value : value;
}

std::uint16_t ToF16(float value) {
  const std::uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::abs(value);
  if (std::isnan(value)) return 0x7E00;
  if (magnitude >= 65520) return sign | 0x7C00;
  if (magnitude < 0x1p-14F) return sign | static_cast<std::uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  const std::uint32_t bits = std::bit_cast<std::uint32_t>(magnitude) - ((127 - 15) << 23);
  return sign | (bits + 0xFFF + ((bits >> 13) & 1)) >> 13;
}

float FromF8E4M3(std::uint8_t bits) {
  if (IsNanF8E4M3(bits)) return std::nanf("");
  // The same fields inside an F16, whose exponent bias is 8 higher.
  return 256 * FromF16(static_cast<std::uint16_t>((bits & 0x80) << 8 | (bits & 0x7F) << 7));
}

void Widen(const void* source, DType dtype, std::int64_t count, float* target) {
  switch (dtype) {
    case DType::kF32:
      return WidenEach<float>(source, count, target, [](float value) { return value; });
    case DType::kF16:
      return WidenEach<std::uint16_t>(source, count, target, FromF16);
    case DType::kBF16:
      return WidenEach<std::uint16_t>(source, count, target, FromBF16);
    case DType::kF8E4M3:
      return WidenEach<std::uint8_t>(source, count, target, FromF8E4M3);
    case DType::kI8:
      return WidenEach<std::int8_t>(source, count, target,
                                    [](int value) { return static_cast<float>(value); });
  }
}

}  // namespace moiety
