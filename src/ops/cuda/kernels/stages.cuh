#pragma once

#include "ops/cuda/kernels/fragments.cuh"
#include "ops/cuda/kernels/gemm.h"
#include "ops/matrix.h"

// What the GEMMs' weight formats have in common. A warp multiplies two panels, a stage of one or two steps at
// a time, and each half of its lanes copies and reads one of them. A format is a class with:
//
//   kSteps, and kPanelBytes, the shared memory for one panel's stage;
//   Fetch(stage, slot), which starts to copy the packed bytes there;
//   Accumulate(slot, inputs, sums), which multiplies them.
//
// Every code becomes BF16 exactly, and the scales are applied to the sums.

namespace moiety::cuda {

inline constexpr int kMostStageSteps = 2;
inline constexpr int kCopyBytes = 16;
inline constexpr int kPanelLanes = kWarp / 2;
// The bytes that a panel's lanes copy with one instruction.
inline constexpr int kPanelCopyBytes = kPanelLanes * kCopyBytes;

struct alignas(128) WeightRing {
  std::byte bytes[kWeightRingBytes];
};

MOIETY_DEVICE int PanelOfLane() { return Lane() / kPanelLanes; }
// Returns the offset of the bytes that the lane copies, among kPanelCopyBytes.
MOIETY_DEVICE int CopyOffset() { return Lane() % kPanelLanes * kCopyBytes; }
// Returns the first of the lane's four outputs, as a row of its panel.
MOIETY_DEVICE int RowOfLane() { return kLaneOutputs * LaneGroup() % kPanelRows; }

// The addresses of the lane's share of each step of its panel.
class PanelSource {
 public:
  // A lane past the matrix's end reads its last panel.
  MOIETY_DEVICE PanelSource(const Matrix& matrix, int first_output)
      : start_(Opaque(matrix.data.address() + CopyOffset() +
                      min(first_output / kPanelRows + PanelOfLane(), matrix.panels() - 1) *
                          matrix.panel_bytes())),
        header_bytes_(HasScales(matrix.encoding) ? matrix.header_bytes() : 0),
        group_bytes_(static_cast<int>(matrix.group_bytes())),
        group_shift_(matrix.group_cols == 8 * kStepCols ? 3 : matrix.group_cols / (2 * kStepCols)) {}

  MOIETY_DEVICE const std::byte* Header(unsigned step) const {
    return start_ + (step >> group_shift_) * group_bytes_;
  }
  MOIETY_DEVICE const std::byte* Codes(unsigned step, unsigned step_bytes) const {
    return start_ + (((step >> group_shift_) + 1) * header_bytes_ + step * step_bytes);
  }
  MOIETY_DEVICE int StepInGroup(int step) const { return step & ((1 << group_shift_) - 1); }

 private:
  const std::byte* start_;
  unsigned header_bytes_;
  unsigned group_bytes_;
  int group_shift_;  // Log2 of the steps in a group, of which there are 1, 2, 4 or 8.
};

// One stage's inputs, in global or in shared memory, as a lane sees them.
template <int kFragments>
struct StageInputs {
  // Returns inputs of the lane's row of a fragment. `col` counts from the lane's first column of the step.
  template <class T>
  MOIETY_DEVICE T Load(int fragment, int step, int col, int plane) const {
    const std::uint16_t* address = starts[fragment] + (plane * plane_stride + step * step_stride + col);
    return are_shared ? *reinterpret_cast<const T*>(address) : LoadConstant<T>(address);
  }

  // Returns the lane's eight columns of the first plane.
  MOIETY_DEVICE uint4 Row(int fragment, int step) const {
    return are_shared ? Load<uint4>(fragment, step, 0, 0) : loaded[fragment][step];
  }

  // Calls body(fragment) for the first half of the fragments, and for the second if it has any rows. A finer
  // choice would leave too few independent products between two branches.
  template <class Body>
  MOIETY_DEVICE void ForEachFragment(const Body& body) const {
    MOIETY_UNROLL
    for (int f = 0; f < kFragments / 2; ++f) body(f);
    if (rows <= kFragments / 2 * kFragmentRows) return;
    MOIETY_UNROLL
    for (int f = kFragments / 2; f < kFragments; ++f) body(f);
  }

  const std::uint16_t* starts[kFragments];
  bool are_shared;
  int rows;
  int step_stride;
  int planes = 1;
  int plane_stride = 0;
  uint4 loaded[kFragments][kMostStageSteps];  // The rows of inputs in global memory, which are read early.
};

MOIETY_DEVICE std::uint32_t WordOf(uint4 words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

MOIETY_DEVICE std::uint32_t ByteOf(std::uint32_t word, int i) { return __byte_perm(word, 0, 0x4440 + i); }

// A scale or a minimum for each of the lane's outputs.
struct Scales {
  float of[kLaneOutputs];
};

// Reads the lane's entries of a header's table of scales or minimums.
MOIETY_DEVICE Scales ReadScales(const std::byte* table, DType type) {
  if (type == DType::kF32) {
    const uint4 words = *As<uint4>(table + 4 * RowOfLane());
    return {{__uint_as_float(words.x), __uint_as_float(words.y), __uint_as_float(words.z),
             __uint_as_float(words.w)}};
  }
  const uint2 pairs = *As<uint2>(table + 2 * RowOfLane());
  if (type == DType::kBF16) return {{LowOf(pairs.x), HighOf(pairs.x), LowOf(pairs.y), HighOf(pairs.y)}};
  return {{WidenF16(pairs.x), WidenF16(pairs.x >> 16), WidenF16(pairs.y), WidenF16(pairs.y >> 16)}};
}

MOIETY_DEVICE void AddScaled(const Sums& terms, const Scales& scales, Sums& sums) {
  MOIETY_UNROLL
  for (int i = 0; i < 2 * kLaneOutputs; ++i)
    sums.of[i / 2][i % 2] = fmaf(terms.of[i / 2][i % 2], scales.of[i / 2], sums.of[i / 2][i % 2]);
}

MOIETY_DEVICE Scales UnitScales() { return {{1, 1, 1, 1}}; }

// Widening codes to BF16 pairs. Each function takes the codes in bytes 0 and 2 of a word.

inline constexpr std::uint32_t kBothHalves = 0x10001;
inline constexpr std::uint32_t kPairOfOnes = 0x3F80 * kBothHalves;
inline constexpr std::uint32_t kNegativeZeros = 0x8000 * kBothHalves;

MOIETY_DEVICE std::uint32_t AddPairs(std::uint32_t a, std::uint32_t b) { return FmaPairs(a, kPairOfOnes, b); }

// Returns the pair -(128 + zero), for a zero point below 128. From 128 to 256, BF16 counts in ones.
MOIETY_DEVICE std::uint32_t OffsetOf(std::uint32_t zero) { return (0xC300 + zero) * kBothHalves; }

// Returns 128 + code + offset, for codes of up to 7 bits.
template <int kBits>
MOIETY_DEVICE std::uint32_t WidenSmall(std::uint32_t codes, std::uint32_t offset) {
  return AddPairs(MaskAndFlip(codes, ((1 << kBits) - 1) * kBothHalves, 0x4300 * kBothHalves), offset);
}

// Returns code - 128. The top bit picks an offset of -128 or -256, whose BF16s differ in just that bit.
MOIETY_DEVICE std::uint32_t WidenBytes(std::uint32_t codes) {
  return WidenSmall<7>(codes, MaskAndFlip(codes, 0x80 * kBothHalves, 0xC380 * kBothHalves));
}

// Widens E4M3 codes, from byte `first` on. A code's fields, moved into BF16's, stand for its value times a
// power of two. The addition carries the sign to the top bit.
MOIETY_DEVICE std::uint32_t WidenFp8(std::uint32_t codes, int first) {
  const std::uint32_t moved = __byte_perm(codes, 0, first == 0 ? 0x4240 : 0x4341) * 16 + 0x7800 * kBothHalves;
  return FmaPairs(moved & 0x87F0 * kBothHalves, 0x7B80 * kBothHalves, kNegativeZeros);
}

// Widens E2M1 codes likewise. The product has one copy of a code for the sign, and one for the other fields.
MOIETY_DEVICE std::uint32_t WidenFp4(std::uint32_t codes) {
  const std::uint32_t moved = (codes & 0xF * kBothHalves) * 0x1040;
  return FmaPairs(moved & 0x81C0 * kBothHalves, 0x7E80 * kBothHalves, kNegativeZeros);
}

}  // namespace moiety::cuda
