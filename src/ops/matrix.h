#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/tensor.h"
#include "ops/encoding.h"

// Packed weights. A matrix is cut into panels of 16 output rows. A panel is a run of 64-byte lines, in which
// each row has one 32-bit word of neighbouring columns. A vector lane is then one output: it sums over the
// inputs in order, with no horizontal step, so its bits cannot depend on the tile or the thread.
//
// Codes of n <= 8 bits take n lines for each 32 columns. Byte b of a row's n words, read as one number of 8n
// bits, has the codes of columns b, b + 4, ... b + 28, from the lowest bit on. So a shift and a mask give the
// four codes that one dot product takes.
//
// With such codes the columns form groups, and a group's lines follow its header. The header has up to five
// tables with an entry for each row: scales, minimums, zero points, and for each subgroup its scales and its
// minimums. The last group may have fewer lines.

namespace moiety {

inline constexpr int kPanelRows = 16;
inline constexpr int kLineBytes = 64;
inline constexpr int kMinGroupCols = 32;
inline constexpr int kMaxGroupCols = 128;
inline constexpr int kMaxSubdividedCols = 256;  // The limit for a group that has subgroups.
inline constexpr int kRotatedCols = 64;

// The type of the one-byte factors by which a subgroup multiplies its group's scale and minimum.
enum class SubScales : std::uint8_t {
  kNone,
  kInt8,
  kNibbles,  // One byte has both: the scale's factor in its low half, and the minimum's in its high one.
  kE4M3,
};

// The shape and format of a packed matrix. A weight is scale * (the value of its code), or with minimums,
// scale * code + minimum.
struct MatrixLayout {
  Encoding encoding = Encoding::kF32;
  int rows = 0;  // Outputs.
  int cols = 0;  // Inputs.
  // The quantisation groups, for the encodings with scales.
  int group_cols = kMaxGroupCols;  // A power of two, from kMinGroupCols on.
  DType scale_type = DType::kF32;  // Or F16, or BF16. Also the type of the minimums.
  bool has_zeros = false;
  // Whether each kRotatedCols columns have gone through a Hadamard transform, as the inputs then must too.
  // The transform keeps dot products, is its own inverse, and spreads an outlier over its group, so that
  // weights and inputs both quantise with less loss.
  bool rotated = false;
  // Only integer encodings without zero points have minimums or subgroups.
  bool has_mins = false;
  SubScales sub_scales = SubScales::kNone;
  int subgroup_cols = kMinGroupCols;  // Or half of that.

  MatrixLayout Sized(int new_rows, int new_cols) const {
    MatrixLayout sized = *this;
    sized.rows = new_rows;
    sized.cols = new_cols;
    return sized;
  }

  constexpr int panels() const { return CeilDiv(rows, kPanelRows); }
  constexpr int padded_cols() const { return RoundUp(cols, rotated ? kRotatedCols : kMinGroupCols); }
  constexpr int groups() const { return HasScales(encoding) ? CeilDiv(padded_cols(), group_cols) : 0; }
  constexpr bool has_subgroups() const { return sub_scales != SubScales::kNone; }
  constexpr int subgroups_per_group() const { return has_subgroups() ? group_cols / subgroup_cols : 0; }
  // Returns the columns that have the same scale.
  constexpr int scaled_cols() const { return has_subgroups() ? subgroup_cols : group_cols; }

  // Returns the bytes that the codes of some columns take in a panel.
  constexpr std::int64_t code_bytes(int some_cols) const {
    return std::int64_t{some_cols} * BitsOf(encoding) * kPanelRows / 8;
  }
  constexpr int scale_bytes() const { return kPanelRows * static_cast<int>(SizeOf(scale_type)); }
  constexpr int subgroup_bytes() const {
    return has_mins && sub_scales != SubScales::kNibbles ? 2 * kPanelRows : kPanelRows;
  }
  constexpr int first_subgroup_byte() const {
    return scale_bytes() * (has_mins ? 2 : 1) + (has_zeros ? kPanelRows : 0);
  }
  constexpr int header_bytes() const {
    return first_subgroup_byte() + subgroups_per_group() * subgroup_bytes();
  }
  constexpr std::int64_t group_bytes() const { return header_bytes() + code_bytes(group_cols); }
  constexpr std::int64_t panel_bytes() const { return code_bytes(padded_cols()) + groups() * header_bytes(); }
  constexpr std::int64_t bytes() const { return panels() * panel_bytes(); }

  bool operator==(const MatrixLayout&) const = default;
};

// How far Precision::kAuto may round a matrix's inputs.
enum class InputRounding : std::uint8_t {
  kFast,  // To what the device multiplies fastest: BF16 for float weights, 8 bits for integer ones.
  kFine,  // To BF16 for float weights, 16 bits for int8 ones, and 8 bits for narrower ones.
  kNone,
  kFp8,  // First to E4M3, with a scale for each 128 columns of a row, as FP8 models are trained.
};

// A packed linear layer: y = weights * x' + bias, where x'[c] = x[input_order[c]] * input_scales[c].
// `input_order`, `input_scales` and `bias` may each be empty.
struct Matrix : MatrixLayout {
  DeviceBytes data;
  InputRounding rounding = InputRounding::kFast;
  DeviceInts input_order;  // -1 stands for a zero.
  DeviceSpan<float> input_scales;
  DeviceSpan<float> bias;
};

// An FFN's activation function. A plain FFN computes f(up), and a gated one
// f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset).
struct Activation {
  enum class Function : std::uint8_t { kSilu, kGelu, kGeluTanh };

  Function function = Function::kSilu;
  float alpha = 1;  // SiLU is x * sigmoid(alpha * x).
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;
};

// The weights of an expert or a dense feed-forward block: down(activation(gate x, up x)). In a plain
// (ungated) FFN, `gate` has no rows. `down` has no input order: the rows of `gate` and `up` are already in
// the order that it needs.
struct Ffn {
  Matrix gate;
  Matrix up;
  Matrix down;
  Activation activation;
};

// Rows that all go through one FFN: out = ffn(x). Without an FFN, there is nothing to do.
struct DenseRows {
  const Ffn* ffn = nullptr;
  Tensor x;
  Tensor out;
};

}  // namespace moiety
