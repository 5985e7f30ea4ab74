#pragma once

#include <cstdint>

#include "ops/encoding.h"

// Where codes of up to 8 bits lie in a panel's lines. ops/matrix.h describes the order.

namespace moiety {

// A part is four neighbouring columns, whose codes take a byte each of one word once they are unpacked.
inline constexpr int kStepParts = 8;

// The place of a part's codes. They begin in one line, and may end in the next.
struct CodePlace {
  constexpr CodePlace(int code_bits, int part)
      : bits(code_bits),
        line(part * bits / 8),
        shift(part * bits % 8),
        low_bits(bits + shift > 8 ? 8 - shift : bits) {}

  constexpr bool straddles() const { return low_bits < bits; }
  // The bits of the unpacked codes that are in the first line, and those that are in the second.
  constexpr std::uint32_t LowMask() const { return 0x01010101U * ((1U << low_bits) - 1); }
  constexpr std::uint32_t HighMask() const { return 0x01010101U * ((1U << bits) - (1U << low_bits)); }

  int bits;
  int line;
  int shift;
  int low_bits;
};

// Returns body<bits>() for an encoding of up to 8 bits.
template <class Body>
auto WithCodeBits(Encoding encoding, const Body& body) {
  switch (BitsOf(encoding)) {
    case 2:
      return body.template operator()<2>();
    case 3:
      return body.template operator()<3>();
    case 4:
      return body.template operator()<4>();
    case 5:
      return body.template operator()<5>();
    case 6:
      return body.template operator()<6>();
    default:
      return body.template operator()<8>();
  }
}

}  // namespace moiety
