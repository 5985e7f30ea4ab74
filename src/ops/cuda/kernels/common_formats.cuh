#pragma once

#include "ops/cuda/kernels/stages.cuh"

// The weight formats that have loops of their own: one encoding, one scale for a stage, and inputs of one
// plane. Only int4 may have zero points.

namespace moiety::cuda {

template <Encoding kEncoding, int kStageSteps>
class CommonFormat {
  static constexpr int kBits = BitsOf(kEncoding);
  static constexpr int kStepBytes = kBits * kLineBytes;
  // A lane reads this many lines of a step. Its codes of 5 or 6 bits begin and end within a byte.
  static constexpr int kLines = CeilDiv(kBits, 4);
  static constexpr bool kHasWholeLines = kBits % 4 == 0;
  // The padding after the lines of each quarter of the lanes, which gives the quarters different banks.
  static constexpr int kPadding = kHasWholeLines ? 32 : 0;
  static constexpr int kPaddedStepBytes = kStepBytes + 4 * kPadding;
  static constexpr int kCodeBytes = kStageSteps * kPaddedStepBytes;
  static constexpr int kMostHeaderBytes = HasScales(kEncoding) ? kPanelRows * (sizeof(float) + 1) : 0;

 public:
  static constexpr int kSteps = kStageSteps;
  static constexpr int kPanelBytes = kCodeBytes + kMostHeaderBytes;

  MOIETY_DEVICE CommonFormat(const Matrix& matrix, int first_output)
      : source_(matrix, first_output),
        first_line_(Padded(FirstBit() / 8 * kLineBytes) + 4 * RowOfLane()),
        scale_type_(matrix.scale_type),
        zeros_(matrix.has_zeros ? kCodeBytes + matrix.scale_bytes() + RowOfLane() : 0),
        copies_header_(CopyOffset() < matrix.header_bytes()) {}

  MOIETY_DEVICE void Fetch(int stage, std::byte* slot) const {
    const std::byte* codes = source_.Codes(stage * kSteps, kStepBytes);
    std::byte* target = slot + Padded(CopyOffset());
    MOIETY_UNROLL
    for (int i = 0; i < kSteps * kStepBytes; i += kPanelCopyBytes) {
      if (kHasWholeLines || i + CopyOffset() < kSteps * kStepBytes) CopyAsync(target + Padded(i), codes + i);
    }
    if (HasScales(kEncoding) && copies_header_)
      CopyAsync(slot + kCodeBytes + CopyOffset(), source_.Header(stage * kSteps));
  }

  template <int kFragments>
  MOIETY_DEVICE void Accumulate(const std::byte* slot, const StageInputs<kFragments>& inputs,
                                Sums (&sums)[kFragments]) const {
    const Scales scales = HasScales(kEncoding) ? ReadScales(slot + kCodeBytes, scale_type_) : UnitScales();
    const std::uint32_t zeros =
        kEncoding == Encoding::kInt4 && zeros_ != 0 ? *As<std::uint32_t>(slot + zeros_) : 0x08080808;
    uint4 weights[kSteps][kLaneOutputs];
    MOIETY_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const std::byte* first = slot + step * kPaddedStepBytes + first_line_;
      uint4 lines[kLines];
      MOIETY_UNROLL
      for (int i = 0; i < kLines; ++i) lines[i] = *As<uint4>(first + i * kLineBytes);
      MOIETY_UNROLL
      for (int o = 0; o < kLaneOutputs; ++o) weights[step][o] = Widen(lines, o, ByteOf(zeros, o));
    }
    inputs.ForEachFragment([&](int f) {
      Sums stage;
      MOIETY_UNROLL
      for (int step = 0; step < kSteps; ++step) MultiplyAdd(weights[step], inputs.Row(f, step), stage);
      AddScaled(stage, scales, sums[f]);
    });
  }

 private:
  MOIETY_DEVICE static int Padded(int offset) { return offset + offset / (kLines * kLineBytes) * kPadding; }
  // Returns where the lane's codes begin in the numbers that the bytes of a step's words form.
  MOIETY_DEVICE static int FirstBit() { return 2 * kBits * LaneQuarter(); }

  // Returns an output's eight weights without their scale, in the order of StagedPlace.
  MOIETY_DEVICE static uint4 Widen(const uint4 (&lines)[kLines], int output, std::uint32_t zero) {
    const auto word = [&](int line) { return WordOf(lines[line], output); };
    if constexpr (kEncoding == Encoding::kBF16) {
      return {__byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
              __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)};
    } else if constexpr (kEncoding == Encoding::kFp8) {
      return {WidenFp8(word(0), 0), WidenFp8(word(0), 1), WidenFp8(word(1), 0), WidenFp8(word(1), 1)};
    } else if constexpr (kEncoding == Encoding::kInt8) {
      return {WidenBytes(word(0)), WidenBytes(word(0) >> 8), WidenBytes(word(1)), WidenBytes(word(1) >> 8)};
    } else if constexpr (kEncoding == Encoding::kFp4) {
      return {WidenFp4(word(0)), WidenFp4(word(0) >> 8), WidenFp4(word(0) >> 4), WidenFp4(word(0) >> 12)};
    } else if constexpr (kEncoding == Encoding::kInt4) {
      const auto pair = [&](int shift) { return WidenSmall<kBits>(word(0) >> shift, OffsetOf(zero)); };
      return {pair(0), pair(8), pair(4), pair(12)};
    } else {
      // A byte of the first line and that of the second, side by side, hold two of the lane's codes.
      const std::uint32_t even = __byte_perm(word(0), word(1), 0x6240) >> FirstBit() % 8;
      const std::uint32_t odd = __byte_perm(word(0), word(1), 0x7351) >> FirstBit() % 8;
      const auto pair = [](std::uint32_t codes) {
        return WidenSmall<kBits>(codes, OffsetOf(1 << (kBits - 1)));
      };
      return {pair(even), pair(odd), pair(even >> kBits), pair(odd >> kBits)};
    }
  }

  PanelSource source_;
  int first_line_;  // The offset in a step of the first words that the lane reads.
  DType scale_type_;
  int zeros_;  // The offset of the lane's zero points in a slot, or 0 if there are none.
  bool copies_header_;
};

}  // namespace moiety::cuda
