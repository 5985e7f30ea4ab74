#include "checkpoint/dummy.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/random.h"

namespace moiety {
namespace {

template <class T, class Make>
void Fill(std::uint32_t seed, std::int64_t first, std::int64_t count, void* target, const Make& make) {
  for (std::int64_t i = 0; i < count; ++i) {
    // A 32-bit hash, which vectorises.
    std::uint32_t bits = (seed + static_cast<std::uint32_t>(first + i)) * 0x9E3779B1;
    bits = (bits ^ (bits >> 15)) * 0x85EBCA77;
    static_cast<T*>(target)[i] = make((bits ^ (bits >> 13)) * 0xC2B2AE3D);
  }
}

}  // namespace

void FillDummyValues(const StoredTensor& tensor, std::int64_t first, std::int64_t count, void* target) {
  const auto seed = static_cast<std::uint32_t>(Digest(tensor.name));
  const float middle = tensor.dummy_constant.value_or(0);
  const float step =
      tensor.dummy_constant ? 0 : 0x1p-31F * std::sqrt(3 / static_cast<float>(tensor.shape.back()));
  const auto value = [=](std::uint32_t bits) {
    return middle + step * static_cast<float>(static_cast<std::int32_t>(bits));
  };
  if (tensor.dtype == DType::kF32) return Fill<float>(seed, first, count, target, value);
  if (tensor.dtype == DType::kF8E4M3) {
    // Magnitudes below 1, and so no NaN.
    return Fill<std::uint8_t>(seed, first, count, target,
                              [](std::uint32_t bits) { return bits >> 24 & 0xB7; });
  }
  if (tensor.dtype == DType::kI32)
    return Fill<std::uint32_t>(seed, first, count, target,
                               [](std::uint32_t bits) { return bits ^ bits >> 16; });
  if (SizeOf(tensor.dtype) == 1) {
    const std::uint32_t exponent = std::bit_cast<std::uint32_t>(middle) >> 23;
    return Fill<std::uint8_t>(seed, first, count, target,
                              [=](std::uint32_t bits) { return exponent != 0 ? exponent : bits >> 24; });
  }
  if (tensor.dtype != DType::kBF16) tensor.Reject("cannot have dummy values");
  Fill<std::uint16_t>(seed, first, count, target,
                      [&](std::uint32_t bits) { return std::bit_cast<std::uint32_t>(value(bits)) >> 16; });
}

}  // namespace moiety
