// The kernels that quantise weights while they load, and the Hadamard rotation that goes with it.

#include <array>
#include <bit>
#include <limits>
#include <span>

#include "ops/code_place.h"
#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/quantize_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/convert-inl.h"
#include "ops/cpu/decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

// Applies the Hadamard butterflies within a vector: between lanes kDistance apart, then at each larger
// distance.
template <int kDistance = 1>
HWY_INLINE Floats RotateLanes(Floats values) {
  if constexpr (kDistance >= kLanes) {
    return values;
  } else {
    constexpr auto kInts = kAs<std::int32_t>;
    const Ints bit = hn::Iota(kInts, 0) & hn::Set(kInts, kDistance);
    const Floats partners = hn::TableLookupLanes(
        values, hn::IndicesFromVec(kF32, hn::Iota(kInts, 0) ^ hn::Set(kInts, kDistance)));
    const auto is_first = hn::RebindMask(kF32, hn::Eq(bit, hn::Zero(kInts)));
    return RotateLanes<2 * kDistance>(
        hn::MulAdd(values, hn::IfThenElse(is_first, hn::Set(kF32, 1), hn::Set(kF32, -1)), partners));
  }
}

template <int kVectors>
HWY_INLINE void AddButterflies(Floats (&vectors)[kVectors]) {
  constexpr int kBits = std::countr_zero(unsigned{kVectors});
  MOIETY_UNROLL for (int bit = 0; bit < kBits; ++bit) {
    const int distance = 1 << bit;
    MOIETY_UNROLL for (int i = 0; i < kVectors; ++i) {
      if ((i & distance) != 0) continue;
      const Floats difference = vectors[i] - vectors[i + distance];
      vectors[i] += vectors[i + distance];
      vectors[i + distance] = difference;
    }
  }
}

void Rotate(float* values, int count) {
  constexpr int kVectors = kRotatedCols / kLanes;
  for (float* group = values; group < values + count; group += kRotatedCols) {
    Floats vectors[kVectors];
    for (int i = 0; i < kVectors; ++i) vectors[i] = RotateLanes(LoadFloats(group + i * kLanes));
    AddButterflies(vectors);
    for (int i = 0; i < kVectors; ++i)
      hn::StoreU(vectors[i] * hn::Set(kF32, 0.125F), kF32, group + i * kLanes);
  }
}

// From here on a lane is a row of a panel and a vector is a column, so no step crosses lanes.

// Applies the butterflies of Rotate between eight columns that are kDistance apart.
template <int kDistance>
HWY_INLINE void RotateEight(Floats* columns, float gain) {
  Floats eight[8];
  MOIETY_UNROLL for (int i = 0; i < 8; ++i) eight[i] = columns[i * kDistance];
  AddButterflies(eight);
  MOIETY_UNROLL for (int i = 0; i < 8; ++i) columns[i * kDistance] = eight[i] * hn::Set(kF32, gain);
}

HWY_INLINE void RotateColumns(Floats* columns) {
  for (int i = 0; i < kRotatedCols; i += 8) RotateEight<1>(columns + i, 1);
  for (int i = 0; i < 8; ++i) RotateEight<8>(columns + i, 0.125F);
}

HWY_INLINE Floats InverseOf(Floats values) { return hn::Set(kF32, 1) / values; }

// Returns the integers nearest to values * gain.
HWY_INLINE Floats StepsOf(Floats values, Floats gain) {
  return hn::MulAdd(values, gain, hn::Set(kF32, kRounder)) - hn::Set(kF32, kRounder);
}

// Returns the smallest BF16 scale with which no value exceeds `limit` steps, or the BF16 that is `later`
// places above it.
HWY_INLINE Floats CoveringScale(Floats largest, float limit, std::uint32_t later = 0) {
  const Words bits = AsWords(hn::Max(largest / hn::Set(kF32, limit), hn::Set(kF32, kLeastScale)));
  return AsFloats((bits + hn::Set(kWords, 0xFFFF + (later << 16))) & hn::Set(kWords, 0xFFFF0000));
}

// A quantisation group: its columns, and the lines that their codes go to.
struct Group {
  const Floats* columns;
  int cols;
  Floats largest;  // Each row's largest magnitude.
  std::byte* lines;

  // Packs and stores the group's codes. Each is code_of(column) + `zero`.
  template <int kBits, class CodeOf>
  HWY_INLINE void StoreCodes(std::uint32_t zero, const CodeOf& code_of) const {
    for (int first = 0; first < cols; first += kStepCols) {
      Words words[kBits];
      MOIETY_UNROLL for (Words& word : words) word = hn::Zero(kWords);
      MOIETY_UNROLL for (int part = 0; part < kStepParts; ++part) {
        Words codes = hn::Set(kWords, zero * 0x01010101);
        MOIETY_KEEP_LOOP for (int i = 0; i < 4; ++i) codes +=
            hn::ShiftLeftSame(AsWords(code_of(columns[first + 4 * part + i])), 8 * i);
        const CodePlace place(kBits, part);
        words[place.line] |= hn::ShiftLeftSame(Masked(codes, place.LowMask()), place.shift);
        if (place.straddles())
          words[place.line + 1] |= hn::ShiftRightSame(Masked(codes, place.HighMask()), place.low_bits);
      }
      MOIETY_UNROLL for (int line = 0; line < kBits; ++line) {
        hn::StoreU(words[line], kWords,
                   reinterpret_cast<std::uint32_t*>(lines + (first / kStepCols * kBits + line) * kLineBytes));
      }
    }
  }
};

// Quantises a group to int8, and returns its scales. Neighbouring scales round quite differently, so the best
// of a few leaves a tenth less squared error. In a small group they differ more, and more are worth trying.
Floats ToInt8(const Group& group) {
  constexpr int kAtOnce = 4;
  const Floats first = CoveringScale(group.largest, 127);
  Floats scale = first;
  Floats least_error = hn::Set(kF32, std::numeric_limits<float>::infinity());
  for (int tried = 0; tried < 256 / group.cols; tried += kAtOnce) {
    Floats candidates[kAtOnce];
    Floats gains[kAtOnce];
    Floats squares[kAtOnce];
    MOIETY_UNROLL for (int c = 0; c < kAtOnce; ++c) {
      candidates[c] = CoveringScale(group.largest, 127, tried + c);
      gains[c] = InverseOf(candidates[c]);
      squares[c] = hn::Zero(kF32);
    }
    for (const Floats& column : std::span(group.columns, group.cols)) {
      MOIETY_UNROLL for (int c = 0; c < kAtOnce; ++c) {
        const Floats miss = hn::NegMulAdd(column, gains[c], StepsOf(column, gains[c]));
        squares[c] = hn::MulAdd(miss, miss, squares[c]);
      }
    }
    MOIETY_UNROLL for (int c = 0; c < kAtOnce; ++c) {
      const Floats growth = candidates[c] / first;
      const Floats error = squares[c] * growth * growth;
      scale = hn::IfThenElse(hn::Lt(error, least_error), candidates[c], scale);
      least_error = hn::Min(least_error, error);
    }
  }
  const Floats gain = InverseOf(scale);
  group.StoreCodes<8>(128, [&](Floats column) HWY_ATTR { return RoundToInts(column * gain); });
  return scale;
}

Floats ToFp8(const Group& group) {
  const Floats scale = CoveringScale(group.largest, 448);
  const Floats gain = InverseOf(scale);
  group.StoreCodes<8>(0, [&](Floats column) HWY_ATTR { return E4M3Codes(column * gain); });
  return scale;
}

// The levels of a narrow encoding: evenly spaced integers.
template <int kCodeBits>
struct EvenLevels {
  static constexpr int kBits = kCodeBits;
  static constexpr int kZero = 1 << (kBits - 1);
  // The values to which a group's extreme is mapped, in turn.
  static constexpr std::array kPlaces = {0.6F - kZero, 0.1F - kZero, -0.4F - kZero, -1.0F - kZero};

  static HWY_INLINE Floats Nearest(Floats share, Floats gain) {
    return hn::Clamp(StepsOf(share, gain), hn::Set(kF32, -kZero), hn::Set(kF32, kZero - 1));
  }
  static HWY_INLINE Ints CodeOf(Floats level) { return RoundToInts(level); }
};

// The levels of Encoding::kNormal3.
struct NormalLevels {
  static constexpr int kBits = 3;
  static constexpr int kZero = 0;
  static constexpr std::array kPlaces = {-15.4F, -17.3F, -19.2F, -21.1F};

  static HWY_INLINE Floats Nearest(Floats share, Floats gain) {
    const Floats twice = share * (gain + gain);
    Floats nearest = hn::Set(kF32, kNormal3Levels[0]);
    MOIETY_UNROLL for (int code = 1; code < 8; ++code) {
      const auto is_past_middle =
          hn::Gt(twice, hn::Set(kF32, kNormal3Levels[code - 1] + kNormal3Levels[code]));
      nearest = hn::IfThenElse(is_past_middle, hn::Set(kF32, kNormal3Levels[code]), nearest);
    }
    return nearest;
  }
  // The levels are near enough to a line that rounding along it finds their codes.
  static HWY_INLINE Ints CodeOf(Floats level) {
    return RoundToInts(hn::MulAdd(level, hn::Set(kF32, 0.255F), hn::Set(kF32, 3.7F)));
  }
};

// Quantises a group to 3 to 6 bits, and returns its scales. The value of largest magnitude maps to the
// negative end of the levels, which reaches further, whatever its sign. A few targets for it are tried, and
// the one wins that leaves the least squared error once the scale has been fitted to the codes.
template <class Levels>
Floats ToLevels(const Group& group) {
  constexpr std::array kPlaces = Levels::kPlaces;
  constexpr int kTries = kPlaces.size();
  const std::span columns(group.columns, group.cols);
  Floats highest = hn::Zero(kF32);
  for (const Floats& column : columns) highest = hn::Max(highest, column);
  const Floats extreme = hn::IfThenElse(hn::Eq(highest, group.largest), highest, hn::Neg(group.largest));
  const Floats to_share = InverseOf(extreme);

  Floats products[kTries];
  Floats squares[kTries];
  MOIETY_UNROLL for (int p = 0; p < kTries; ++p) products[p] = squares[p] = hn::Zero(kF32);
  for (const Floats& column : columns) {
    const Floats share = column * to_share;
    MOIETY_UNROLL for (int p = 0; p < kTries; ++p) {
      const Floats steps = Levels::Nearest(share, hn::Set(kF32, kPlaces[p]));
      products[p] = hn::MulAdd(steps, share, products[p]);
      squares[p] = hn::MulAdd(steps, steps, squares[p]);
    }
  }
  Floats best_fit = hn::Zero(kF32);
  Floats gain = hn::Zero(kF32);
  MOIETY_UNROLL for (int p = 0; p < kTries; ++p) {
    const Floats fit = products[p] * products[p] / squares[p];
    gain = hn::IfThenElse(hn::Gt(fit, best_fit), squares[p] / products[p], gain);
    best_fit = hn::Max(best_fit, fit);
  }

  // A least-squares scale shrinks every weight a little, and over many layers that bias matters more than the
  // noise. So the stored scale is the one for which dequantised . original equals original . original.
  Floats product = hn::Zero(kF32);
  Floats square = hn::Zero(kF32);
  group.StoreCodes<Levels::kBits>(Levels::kZero, [&](Floats column) HWY_ATTR {
    const Floats share = column * to_share;
    const Floats steps = Levels::Nearest(share, gain);
    product = hn::MulAdd(steps, share, product);
    square = hn::MulAdd(share, share, square);
    return Levels::CodeOf(steps);
  });
  return square / product * extreme;
}

HWY_INLINE void LoadColumns(Encoding encoding, const std::byte* lines, int cols, Floats* columns) {
  for (int col = 0; col < cols; lines += kLineBytes) {
    const Words words = LoadWords(lines);
    if (encoding == Encoding::kBF16) {
      columns[col++] = AsFloats(BF16ToFloat::Part<0>(words));
      columns[col++] = AsFloats(BF16ToFloat::Part<1>(words));
    } else {
      columns[col++] = AsFloats(words);
    }
  }
}

// Returns each row's largest magnitude. Compares the bits as integers, which unlike a float maximum
// propagates a NaN.
HWY_INLINE Floats LargestOf(const Floats* columns, int cols) {
  Ints largest = hn::Zero(kAs<std::int32_t>);
  for (int col = 0; col < cols; ++col)
    largest = hn::Max(largest, hn::BitCast(kAs<std::int32_t>, hn::Abs(columns[col])));
  return hn::BitCast(kF32, largest);
}

auto RounderFor(Encoding encoding) -> Floats (*)(const Group&) {
  switch (encoding) {
    case Encoding::kFp8:
      return ToFp8;
    case Encoding::kInt8:
      return ToInt8;
    case Encoding::kInt6:
      return ToLevels<EvenLevels<6>>;
    case Encoding::kInt5:
      return ToLevels<EvenLevels<5>>;
    case Encoding::kNormal3:
      return ToLevels<NormalLevels>;
    default:
      return ToLevels<EvenLevels<4>>;
  }
}

void Quantize(Encoding from, const std::byte* floats, const MatrixLayout& layout, std::byte* panel) {
  const auto round = RounderFor(layout.encoding);
  const int run = std::max(layout.group_cols, kRotatedCols);
  const std::int64_t group_bytes = layout.group_bytes();
  for (int first = 0; first < layout.padded_cols(); first += run) {
    const int cols = std::min(run, layout.padded_cols() - first);
    for (int row = 0; row < kPanelRows; row += kLanes) {
      Floats columns[kMaxGroupCols];
      LoadColumns(from, floats + first * BitsOf(from) / 32 * kLineBytes + 4 * row, cols, columns);
      if (layout.rotated) RotateColumns(columns);
      for (int col = 0; col < cols; col += layout.group_cols) {
        std::byte* header = panel + (first + col) / layout.group_cols * group_bytes;
        const int count = std::min(layout.group_cols, cols - col);
        const Floats largest = LargestOf(columns + col, count);
        const Floats scale = round({columns + col, count, largest, header + layout.header_bytes() + 4 * row});
        // A group of zeros gets a scale of 0, and one that is not finite a NaN.
        const Floats usable = hn::IfThenElseZero(hn::Gt(largest, hn::Set(kF32, kLeastScale)), scale);
        hn::StoreU(RoundToBF16(usable + largest * hn::Zero(kF32)), kAs<std::uint16_t>,
                   reinterpret_cast<std::uint16_t*>(header) + row);
      }
    }
  }
}

QuantizeKernels Table() { return {Rotate, Quantize}; }

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
QuantizeKernels GetQuantizeKernels(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
