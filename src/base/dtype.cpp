#include "base/dtype.h"

#include <array>
#include <cmath>
#include <cstring>

#include "base/error.h"

namespace moiety {
namespace {

template <class T>
float AsNumber(T value) {
  return static_cast<float>(value);
}

template <class Bits, float (*kConvert)(Bits) = AsNumber<Bits>>
void WidenEach(const void* source, std::int64_t count, float* target) {
  for (std::int64_t i = 0; i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, static_cast<const char*>(source) + i * sizeof(Bits), sizeof(Bits));
    target[i] = kConvert(bits);
  }
}

}  // namespace

std::string_view Name(DType dtype) {
  constexpr std::array kNames = {"F32", "F16", "BF16", "F8_E4M3",   "F8_E8M0",  "I8",
                                 "U8",  "I32", "I64",  "scaled F8", "scaled I8"};
  return kNames[static_cast<int>(dtype)];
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
  // Moves the sign, exponent and mantissa into an F16, whose exponent bias is 8 higher.
  return 256 * FromF16(static_cast<std::uint16_t>((bits & 0x80) << 8 | (bits & 0x7F) << 7));
}

float FromF8E8M0(std::uint8_t bits) {
  if (bits == 0xFF) return std::nanf("");
  return bits == 0 ? 0x1p-127F : std::bit_cast<float>(std::uint32_t{bits} << 23);
}

void Widen(const void* source, DType dtype, std::int64_t count, float* target) {
  switch (dtype) {
    case DType::kF32:
      return WidenEach<float>(source, count, target);
    case DType::kF16:
      return WidenEach<std::uint16_t, FromF16>(source, count, target);
    case DType::kBF16:
      return WidenEach<std::uint16_t, FromBF16>(source, count, target);
    case DType::kF8E4M3:
      return WidenEach<std::uint8_t, FromF8E4M3>(source, count, target);
    case DType::kF8E8M0:
      return WidenEach<std::uint8_t, FromF8E8M0>(source, count, target);
    case DType::kI8:
      return WidenEach<std::int8_t>(source, count, target);
    case DType::kU8:
      return WidenEach<std::uint8_t>(source, count, target);
    case DType::kI32:
      return WidenEach<std::int32_t>(source, count, target);
    case DType::kI64:
      return WidenEach<std::int64_t>(source, count, target);
    default:
      Fail("{} values cannot be widened without their scales", Name(dtype));
  }
}

}  // namespace moiety
