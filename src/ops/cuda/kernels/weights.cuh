#pragma once

#include "ops/cuda/kernels/fragments.cuh"
#include "ops/matrix.h"

// Reading packed weights, which have the same layout as on the CPU. Every code becomes BF16 exactly; the
// scales are applied to the sums.

namespace moiety::cuda {

// Returns one weight, dequantised.
MOIETY_DEVICE float WeightAt(const Matrix& matrix, int row, int col) {
  const Encoding encoding = matrix.encoding;
  const std::byte* panel = matrix.data.address() + row / kPanelRows * matrix.panel_bytes();
  const int group = col / matrix.group_cols;
  const int headers = HasScales(encoding) ? group + 1 : 0;
  row %= kPanelRows;
  const int word_cols = 32 / BitsOf(encoding);
  const std::byte* word = panel + headers * matrix.header_bytes() + col / word_cols * kLineBytes + 4 * row;
  const int place = col % word_cols;
  if (!HasScales(encoding)) {
    return Load(word,
                encoding == Encoding::kF32   ? DType::kF32
                : encoding == Encoding::kF16 ? DType::kF16
                                             : DType::kBF16,
                place);
  }
  const std::byte* header = panel + group * matrix.group_bytes();
  const float scale = Load(header, matrix.scale_type, row);
  int code = As<std::uint8_t>(word)[place % 4];
  if (encoding == Encoding::kFp8) return scale * WidenE4M3(code);
  if (BitsOf(encoding) == 4) code = code >> (place / 4 * 4) & 15;
  if (encoding == Encoding::kFp4) return scale * (LowOf((code & 8) << 12 | (code & 7) << 6) * 0x1p126F);
  const int zero =
      matrix.has_zeros ? As<std::uint8_t>(header + matrix.scale_bytes())[row] : MiddleCode(encoding);
  return scale * static_cast<float>(code - zero);
}

MOIETY_DEVICE std::uint32_t WordOf(uint4 words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// A lane's weights for one step of kStepCols columns, still packed, with their scales and zero points.
template <Encoding kEncoding>
struct PackedStep {
  static constexpr int kLines = BitsOf(kEncoding) / 4;
  static constexpr int kPlanes = kEncoding == Encoding::kF32 ? 3 : kEncoding == Encoding::kF16 ? 2 : 1;

  // Returns one plane of an output's eight weights, as BF16 and without the scale.
  MOIETY_DEVICE uint4 Widen(int output, int plane) const {
    const auto word = [&](int line) { return WordOf(lines[line], output); };
    if constexpr (kEncoding == Encoding::kBF16) {
      return {word(0), word(1), word(2), word(3)};
    } else if constexpr (BitsOf(kEncoding) == 8) {
      return {Pair(word(0), 0, output), Pair(word(0), 1, output), Pair(word(1), 0, output),
              Pair(word(1), 1, output)};
    } else if constexpr (BitsOf(kEncoding) == 4) {
      const std::uint32_t low = word(0) & 0x0F0F0F0F;
      const std::uint32_t high = word(0) >> 4 & 0x0F0F0F0F;
      return {Pair(low, 0, output), Pair(low, 1, output), Pair(high, 0, output), Pair(high, 1, output)};
    } else {
      Eight values;
      MOIETY_UNROLL
      for (int i = 0; i < 8; ++i) {
        if constexpr (kEncoding == Encoding::kF32) values.of[i] = __uint_as_float(word(i));
        if constexpr (kEncoding == Encoding::kF16) values.of[i] = WidenF16(word(i / 2) >> (i % 2 * 16));
      }
      MOIETY_UNROLL
      for (int earlier = 0; earlier < plane; ++earlier) values.TakePlane();
      return values.TakePlane();
    }
  }

  // Widens bytes 2 * half and 2 * half + 1 of `codes` to a BF16 pair.
  MOIETY_DEVICE std::uint32_t Pair(std::uint32_t codes, int half, int output) const {
    constexpr std::uint32_t kBoth = 0x10001;
    constexpr std::uint32_t kNegativeZeros = 0x8000 * kBoth;
    const std::uint32_t zero = zeros >> (8 * output) & 0xFF;
    const std::uint32_t spread = __byte_perm(codes, 0, half == 0 ? 0x4140 : 0x4342);
    // An FP8 or FP4 code's fields, moved into BF16's, stand for its value times a power of two.
    if constexpr (kEncoding == Encoding::kFp8) {
      return FmaPairs((spread << 8 & kNegativeZeros) | (spread << 4 & 0x07F0 * kBoth), 0x7B80 * kBoth,
                      kNegativeZeros);
    } else if constexpr (kEncoding == Encoding::kFp4) {
      return FmaPairs((spread << 12 & kNegativeZeros) | (spread << 6 & 0x01C0 * kBoth), 0x7E80 * kBoth,
                      kNegativeZeros);
    } else if constexpr (kEncoding == Encoding::kInt4) {
      // From 128 on, BF16 counts in ones, so a code ORed into 128 gives 128 + code.
      return FmaPairs(spread | 0x4300 * kBoth, 0x3F80 * kBoth, (0xC300 | zero) * kBoth);
    } else {
      // From 2^23 on, fp32 counts in ones, so a code in the low byte of 2^23 gives 2^23 + code.
      const auto value = [&](int byte) {
        return __float_as_uint(__uint_as_float(__byte_perm(codes, 0x4B000000, 0x7440 + byte)) -
                               __uint_as_float(0x4B000000 | zero));
      };
      return __byte_perm(value(2 * half), value(2 * half + 1), 0x7632);
    }
  }

  MOIETY_DEVICE float Scale(int output, DType type) const {
    if (!HasScales(kEncoding)) return 1;
    if (type == DType::kF32) return __uint_as_float(WordOf(scales, output));
    const std::uint32_t bits = WordOf(scales, output / 2) >> (output % 2 * 16);
    return type == DType::kBF16 ? LowOf(bits) : WidenF16(bits);
  }

  uint4 lines[kLines];
  uint4 scales;
  std::uint32_t zeros;
};

// A reader of the packed weights of one lane's four outputs.
template <Encoding kEncoding>
class WeightReader {
 public:
  // A lane past the matrix's end reads its last panel.
  MOIETY_DEVICE WeightReader(const Matrix& matrix, int output)
      : panel_(matrix.data.address() + min(output / kPanelRows, matrix.panels() - 1) * matrix.panel_bytes()),
        row_(output % kPanelRows),
        group_shift_(!HasScales(kEncoding) || matrix.group_cols == 128 ? 2 : matrix.group_cols / 64),
        header_bytes_(HasScales(kEncoding) ? matrix.header_bytes() : 0),
        scale_type_(matrix.scale_type),
        has_zeros_(matrix.has_zeros) {}

  MOIETY_DEVICE bool EndsGroup(int step) const { return ((step + 1) & ((1 << group_shift_) - 1)) == 0; }
  MOIETY_DEVICE DType scale_type() const { return scale_type_; }

  MOIETY_DEVICE PackedStep<kEncoding> Read(int step) const {
    constexpr int kLines = PackedStep<kEncoding>::kLines;
    constexpr int kStepBytes = 4 * kLines * kLineBytes;
    const int group = step >> group_shift_;
    const std::byte* lines = panel_ + ((group + 1) * header_bytes_ + step * kStepBytes +
                                       LaneQuarter() * kLines * kLineBytes + 4 * row_);
    PackedStep<kEncoding> packed{};
    MOIETY_UNROLL
    for (int i = 0; i < kLines; ++i) packed.lines[i] = LoadConstant<uint4>(lines + i * kLineBytes);
    if constexpr (HasScales(kEncoding)) {
      const std::byte* header = panel_ + group * (header_bytes_ + (kStepBytes << group_shift_));
      if (scale_type_ == DType::kF32) {
        packed.scales = LoadConstant<uint4>(header + 4 * row_);
      } else {
        const auto pairs = LoadConstant<uint2>(header + 2 * row_);
        packed.scales = {pairs.x, pairs.y, 0, 0};
      }
    }
    if constexpr (kEncoding == Encoding::kInt8 || kEncoding == Encoding::kInt4) {
      const std::byte* zeros =
          panel_ + (group * (header_bytes_ + (kStepBytes << group_shift_)) + header_bytes_ - kPanelRows);
      packed.zeros =
          has_zeros_ ? LoadConstant<std::uint32_t>(zeros + row_) : 0x01010101U * MiddleCode(kEncoding);
    }
    return packed;
  }

 private:
  const std::byte* panel_;
  int row_;
  int group_shift_;  // Log2 of the steps in a group. Float weights are summed in groups too.
  int header_bytes_;
  DType scale_type_;
  bool has_zeros_;
};

}  // namespace moiety::cuda
