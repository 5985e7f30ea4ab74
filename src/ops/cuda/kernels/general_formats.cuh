#pragma once

#include "ops/cuda/kernels/stages.cuh"
#include "ops/cuda/kernels/weights.cuh"

// The two weight formats that take whatever CommonFormat does not, with inputs of any number of planes. They
// decide at run time, which costs instructions and saves code.

namespace moiety::cuda {

// Starts to copy one step's codes.
MOIETY_DEVICE void FetchStep(const PanelSource& source, int step, int bits, std::byte* slot) {
  const std::byte* codes = source.Codes(step, bits * kLineBytes);
  MOIETY_NO_UNROLL
  for (int i = 0; i + CopyOffset() < bits * kLineBytes; i += kPanelCopyBytes)
    CopyAsync(slot + CopyOffset() + i, codes + i);
}

// Multiplies over half a step, of which a lane holds four columns.
MOIETY_DEVICE void MultiplyAddHalf(const uint2 (&outputs)[kLaneOutputs], uint2 row, Sums& sums) {
  MOIETY_UNROLL
  for (int o = 0; o < kLaneOutputs; o += 2) {
    Mma(sums.of[o][0], sums.of[o][1], sums.of[o + 1][0], sums.of[o + 1][1],
        {outputs[o].x, outputs[o + 1].x, outputs[o].y, outputs[o + 1].y}, row);
  }
}

// The format of F32, F16 and BF16 weights, which are multiplied plane by plane.
class AnyFloats {
 public:
  static constexpr int kSteps = 1;
  static constexpr int kPanelBytes = 32 * kLineBytes;

  MOIETY_DEVICE AnyFloats(const Matrix& matrix, int first_output)
      : source_(matrix, first_output), encoding_(matrix.encoding) {}

  MOIETY_DEVICE void Fetch(int stage, std::byte* slot) const { FetchStep(source_, stage, bits(), slot); }

  template <int kFragments>
  MOIETY_DEVICE void Accumulate(const std::byte* slot, const StageInputs<kFragments>& inputs,
                                Sums (&sums)[kFragments]) const {
    Eight rest[kLaneOutputs];
    Read(slot + LaneQuarter() * bits() / 4 * kLineBytes + 4 * RowOfLane(), rest);
    const int weight_planes = encoding_ == Encoding::kF32 ? 3 : encoding_ == Encoding::kF16 ? 2 : 1;
    MOIETY_NO_UNROLL
    for (int weight_plane = 0; weight_plane < weight_planes; ++weight_plane) {
      uint4 weights[kLaneOutputs];
      MOIETY_UNROLL
      for (int o = 0; o < kLaneOutputs; ++o) weights[o] = rest[o].TakePlane();
      // Products of two low-order planes are skipped, since they are below fp32's last bit.
      const int planes = inputs.planes == 1 ? 1 : inputs.planes - weight_plane;
      inputs.ForEachFragment([&](int f) {
        Sums step;
        MOIETY_NO_UNROLL
        for (int plane = planes - 1; plane >= 0; --plane)
          MultiplyAdd(weights, inputs.template Load<uint4>(f, 0, 0, plane), step);
        AddScaled(step, UnitScales(), sums[f]);
      });
    }
  }

 private:
  MOIETY_DEVICE int bits() const { return encoding_ == Encoding::kF32 ? 32 : 16; }

  MOIETY_DEVICE void Read(const std::byte* lines, Eight (&values)[kLaneOutputs]) const {
    const auto read = [&](int line_cols, const auto& widen) {
      MOIETY_UNROLL
      for (int col = 0; col < 8; ++col) {
        const uint4 line = *As<uint4>(lines + col / line_cols * kLineBytes);
        MOIETY_UNROLL
        for (int o = 0; o < kLaneOutputs; ++o)
          values[o].of[StagedPlace(col)] = widen(WordOf(line, o) >> col % line_cols * 16);
      }
    };
    if (encoding_ == Encoding::kF32) return read(1, [](std::uint32_t word) { return __uint_as_float(word); });
    if (encoding_ == Encoding::kF16) return read(2, [](std::uint32_t word) { return WidenF16(word); });
    read(2, [](std::uint32_t word) { return LowOf(word); });
  }

  PanelSource source_;
  Encoding encoding_;
};

// The format of codes of up to 8 bits, with any kind of header. A slot has a step's codes, and then its
// group's header with only this step's subgroups. A step is multiplied in halves, as small as any subgroup.
class AnyCodes {
  static constexpr int kCodeBytes = 8 * kLineBytes;
  static constexpr int kHalfCols = kStepCols / 2;

 public:
  static constexpr int kSteps = 1;
  // Scales and minimums in fp32, and two tables for each of two subgroups.
  static constexpr int kPanelBytes = kCodeBytes + kPanelRows * (2 * sizeof(float) + 2 * 2);

  MOIETY_DEVICE AnyCodes(const Matrix& matrix, int first_output)
      : source_(matrix, first_output),
        layout_(matrix),
        bits_(BitsOf(matrix.encoding)),
        half_stride_(matrix.subgroup_cols == kHalfCols ? matrix.subgroup_bytes() : 0) {
    const int step_bytes = matrix.has_subgroups() ? matrix.subgroup_bytes() + half_stride_ : 0;
    copies_header_ = CopyOffset() < matrix.first_subgroup_byte() + step_bytes;
    header_stride_ = CopyOffset() < matrix.first_subgroup_byte() ? 0 : step_bytes;
    if (!HasTable(matrix.encoding)) return;
    const CodeTable& table = DeviceTableOf(matrix.encoding);
    const auto* levels = reinterpret_cast<const std::uint32_t*>(&table.levels);
    MOIETY_UNROLL
    for (int i = 0; i < 4; ++i) levels_[i] = levels[i] ^ 0x80808080;
    unit_ = table.unit;
  }

  MOIETY_DEVICE void Fetch(int stage, std::byte* slot) const {
    FetchStep(source_, stage, bits_, slot);
    if (!copies_header_) return;
    CopyAsync(slot + kCodeBytes + CopyOffset(),
              source_.Header(stage) + source_.StepInGroup(stage) * header_stride_);
  }

  template <int kFragments>
  MOIETY_DEVICE void Accumulate(const std::byte* slot, const StageInputs<kFragments>& inputs,
                                Sums (&sums)[kFragments]) const {
    const std::byte* header = slot + kCodeBytes;
    MOIETY_NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int part = 4 * half + LaneQuarter();
      uint2 weights[kLaneOutputs];
      Widen(slot, part, weights);
      Scales scales = ReadScales(header, layout_.scale_type);
      Scales mins =
          layout_.has_mins ? ReadScales(header + layout_.scale_bytes(), layout_.scale_type) : Scales{};
      ApplyFactors(header + layout_.first_subgroup_byte() + half * half_stride_ + RowOfLane(), scales, mins);
      const auto multiply = [&](int f, const auto& by) {
        MOIETY_NO_UNROLL
        for (int plane = inputs.planes - 1; plane >= 0; --plane)
          by(inputs.template Load<uint2>(f, 0, 4 * part - 8 * LaneQuarter(), plane));
      };
      inputs.ForEachFragment([&](int f) {
        Sums products;
        multiply(f, [&](uint2 row) { MultiplyAddHalf(weights, row, products); });
        AddScaled(products, scales, sums[f]);
      });
      if (!layout_.has_mins) continue;
      // A minimum multiplies the sum of the inputs, which is their product with ones.
      inputs.ForEachFragment([&](int f) {
        float totals[4] = {};
        multiply(f, [&](uint2 row) {
          Mma(totals[0], totals[1], totals[2], totals[3],
              {kPairOfOnes, kPairOfOnes, kPairOfOnes, kPairOfOnes}, row);
        });
        MOIETY_UNROLL
        for (int i = 0; i < 2 * kLaneOutputs; ++i)
          sums[f].of[i / 2][i % 2] = fmaf(totals[i % 2], mins.of[i / 2], sums[f].of[i / 2][i % 2]);
      });
    }
  }

 private:
  // Widens the four columns of one part for each of the lane's outputs.
  MOIETY_DEVICE void Widen(const std::byte* slot, int part, uint2 (&weights)[kLaneOutputs]) const {
    const CodePlace place(bits_, part);
    const std::byte* line = slot + place.line * kLineBytes + 4 * RowOfLane();
    const uint4 low = *As<uint4>(line);
    const uint4 high = *As<uint4>(line + kLineBytes);  // Masked out unless the codes straddle.
    const auto each = [&](const auto& widen) {
      MOIETY_UNROLL
      for (int o = 0; o < kLaneOutputs; ++o) {
        weights[o] = widen(o, (WordOf(low, o) >> place.shift & place.LowMask()) |
                                  (WordOf(high, o) << place.low_bits & place.HighMask()));
      }
    };
    if (layout_.encoding == Encoding::kFp8)
      return each([](int, std::uint32_t codes) { return uint2{WidenFp8(codes, 0), WidenFp8(codes, 1)}; });
    if (HasTable(layout_.encoding)) {
      return each([&](int, std::uint32_t codes) {
        const std::uint32_t levels = LookUp(codes);
        return uint2{WidenBytes(levels), WidenBytes(levels >> 8)};
      });
    }
    const std::uint32_t zeros =
        layout_.has_zeros ? *As<std::uint32_t>(slot + kCodeBytes + layout_.scale_bytes() + RowOfLane())
                          : 0x01010101U * (layout_.has_mins ? 0 : 1 << (bits_ - 1));
    if (bits_ < 8) {
      return each([&](int o, std::uint32_t codes) {
        const std::uint32_t offset = OffsetOf(ByteOf(zeros, o));
        return uint2{WidenSmall<7>(codes, offset), WidenSmall<7>(codes >> 8, offset)};
      });
    }
    each([&](int o, std::uint32_t codes) {
      const std::uint32_t offset = WidenBytes(ByteOf(zeros, o) * kBothHalves) ^ kNegativeZeros;
      return uint2{AddPairs(WidenBytes(codes), offset), AddPairs(WidenBytes(codes >> 8), offset)};
    });
  }

  // Returns 128 + the level of each of four codes. A byte permutation indexes eight levels, by nibbles.
  MOIETY_DEVICE std::uint32_t LookUp(std::uint32_t codes) const {
    const std::uint32_t nibbles = __byte_perm(codes | codes >> 4, 0, 0x4420);
    return __byte_perm(__byte_perm(levels_[0], levels_[1], nibbles & 0x7777),
                       __byte_perm(levels_[2], levels_[3], nibbles & 0x7777),
                       0x3210 | (nibbles >> 1 & 0x4444));
  }

  // Multiplies a group's scales and minimums by a subgroup's factors, and the scales by the table's unit.
  MOIETY_DEVICE void ApplyFactors(const std::byte* factors, Scales& scales, Scales& mins) const {
    MOIETY_UNROLL
    for (float& scale : scales.of) scale *= unit_;
    if (!layout_.has_subgroups()) return;
    const std::uint32_t of_scales = *As<std::uint32_t>(factors);
    MOIETY_UNROLL
    for (int o = 0; o < kLaneOutputs; ++o)
      scales.of[o] *= ScaleFactor(layout_.sub_scales, ByteOf(of_scales, o));
    if (!layout_.has_mins) return;
    const std::uint32_t of_mins = *As<std::uint32_t>(factors + layout_.subgroup_bytes() - kPanelRows);
    MOIETY_UNROLL
    for (int o = 0; o < kLaneOutputs; ++o) mins.of[o] *= MinFactor(layout_.sub_scales, ByteOf(of_mins, o));
  }

  PanelSource source_;
  MatrixLayout layout_;
  int bits_;
  int half_stride_;    // From the factors of a step's first half to those of its second.
  int header_stride_;  // From the header bytes that the lane copies for one step of a group to the next's.
  bool copies_header_;
  std::uint32_t levels_[4] = {};  // 128 + each level of the table.
  float unit_ = 1;
};

}  // namespace moiety::cuda
