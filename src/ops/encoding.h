#pragma once

#include <array>
#include <cstdint>
#include <string_view>

// The ways in which a single packed weight is stored.

namespace moiety {

enum class Encoding : std::uint8_t {
  kF32,
  kF16,
  kBF16,
  kFp8,  // E4M3.
  // Evenly spaced integers: a code less the zero point, which is MiddleCode unless each group has its own.
  kInt8,
  kInt6,
  kInt5,
  kInt4,
  kInt2,
  // Indices into a CodeTable.
  kFp4,      // E2M1.
  kInt3,     // -4 to 3.
  kNormal3,  // Levels that are fitted to a normal distribution.
  // The values that GGUF's IQ types can take.
  kIq4,
  kIq3S,
  kIq3Xxs,
  kIq2,
  kIq1,
};

std::string_view Name(Encoding encoding);

constexpr int BitsOf(Encoding encoding) {
  switch (encoding) {
    case Encoding::kF32:
      return 32;
    case Encoding::kF16:
    case Encoding::kBF16:
      return 16;
    case Encoding::kFp8:
    case Encoding::kInt8:
      return 8;
    case Encoding::kInt6:
      return 6;
    case Encoding::kInt5:
      return 5;
    case Encoding::kInt3:
    case Encoding::kNormal3:
    case Encoding::kIq2:
    case Encoding::kIq1:
      return 3;
    case Encoding::kInt2:
      return 2;
    default:
      return 4;
  }
}

// Whether a code stands for an integer, so that its products with rounded inputs are exact.
constexpr bool IsInteger(Encoding encoding) { return encoding >= Encoding::kInt8; }
constexpr bool HasTable(Encoding encoding) { return encoding >= Encoding::kFp4; }
constexpr bool HasScales(Encoding encoding) { return encoding >= Encoding::kFp8; }
constexpr int MiddleCode(Encoding encoding) { return 1 << (BitsOf(encoding) - 1); }

// The values of up to 16 codes: unit * levels[code].
struct CodeTable {
  std::array<std::int8_t, 16> levels;
  float unit = 1;
};

// Lopsided, since a group's extreme value always takes the negative end.
inline constexpr std::array<std::int8_t, 16> kNormal3Levels = {-16, -10, -6, -2, 1, 4, 8, 13};

// The tables of the encodings from kFp4 on. Where a format has signs, the top bit of a code is the sign.
inline constexpr std::array<CodeTable, 8> kCodeTables = {{
    {{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 0.5F},
    {{-4, -3, -2, -1, 0, 1, 2, 3}},
    {kNormal3Levels},
    {{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}},
    {{1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}},
    {{2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31}, 0.5F},
    {{8, 25, 43, 0, -8, -25, -43, 0}, 0.125F},
    // -1, 0 and 1, raised by an eighth, and then lowered by one.
    {{-7, 1, 9, 0, -9, -1, 7, 0}, 0.125F},
}};

constexpr int TableIndex(Encoding encoding) {
  return static_cast<int>(encoding) - static_cast<int>(Encoding::kFp4);
}

// Returns the table of an encoding that has one.
inline const CodeTable& TableOf(Encoding encoding) { return kCodeTables[TableIndex(encoding)]; }

// Returns the largest magnitude among an integer encoding's levels.
int LargestLevel(Encoding encoding);

}  // namespace moiety
