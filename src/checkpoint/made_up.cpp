#include "checkpoint/made_up.h"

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

void MakeUpValues(const StoredTensor& tensor, std::int64_t first, std::int64_t count, void* target) {
  const auto seed = static_cast<std::uint32_t>(Digest(tensor.name));
  const bool is_vector = tensor.shape.size() == 1;
  const float middle = is_vector ? 1 : 0;
  const float step = is_vector ? 0 : 0x1p-31F * std::sqrt(3 / static_cast<float>(tensor.shape.back()));
  const auto value = [=](std::uint32_t bits) {
    return middle + step * static_cast<float>(static_cast<std::int32_t>(bits));
  };
  if (tensor.dtype == DType::kF32) return Fill<float>(seed, first, count, target, value);
  if (tensor.dtype == DType::kF8E4M3) {
    // Magnitudes below 1, and so no NaN.
    return Fill<std::uint8_t>(seed, first, count, target,
                              [](std::uint32_t bits) { return bits >> 24 & 0xB7; });
  }
  Fill<std::uint16_t>(seed, first, count, target,
                      [&](std::uint32_t bits) { return std::bit_cast<std::uint32_t>(value(bits)) >> 16; });
}

}  // namespace moiety
