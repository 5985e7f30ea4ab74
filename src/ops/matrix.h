#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/tensor.h"

// Packed weights. A matrix is cut into panels of 16 output rows. A panel is a run of 64-byte lines, in which
// each row has one 32-bit word of neighbouring columns. A vector lane is then one output: it sums over the
// inputs in order, with no horizontal step, so its bits cannot depend on the tile or the thread.
//
// In the encodings of 8 bits and fewer, the columns form groups. A group's lines follow its 16 scales and, if
// the layout has them, its 16 one-byte zero points. The last group may be short.

namespace moiety {

inline constexpr int kPanelRows = 16;
inline constexpr int kLineBytes = 64;
inline constexpr int kMinGroupCols = 32;
inline constexpr int kMaxGroupCols = 128;
inline constexpr int kRotatedCols = 64;

// How a packed weight is stored.
enum class Encoding : std::uint8_t {
  kF32,
  kF16,
  kBF16,
  kFp8,   // scale * E4M3
  kInt8,  // scale * (code - zero). Without zero points, zero is 128.
  // scale * (code - zero). Without zero points, zero is 8. Byte b of a word has column b in its low nibble,
  // and column 4 + b in its high one.
  kInt4,
  kFp4,  // scale * E2M1, with the nibble order of kInt4.
};

std::string_view Name(Encoding encoding);

constexpr int BitsOf(Encoding encoding) {
  if (encoding == Encoding::kF32) return 32;
  if (encoding == Encoding::kF16 || encoding == Encoding::kBF16) return 16;
  return encoding == Encoding::kFp8 || encoding == Encoding::kInt8 ? 8 : 4;
}
constexpr bool HasScales(Encoding encoding) { return BitsOf(encoding) <= 8; }
constexpr int MiddleCode(Encoding encoding) { return 1 << (BitsOf(encoding) - 1); }

// The shape and format of a packed matrix.
struct MatrixLayout {
  Encoding encoding = Encoding::kF32;
  int rows = 0;  // Outputs.
  int cols = 0;  // Inputs.
  // The quantisation groups, for the encodings with scales.
  int group_cols = kMaxGroupCols;  // 32, 64 or 128.
  DType scale_type = DType::kF32;  // Or F16, or BF16.
  bool has_zeros = false;
  // Whether each kRotatedCols columns have gone through a Hadamard transform, as the inputs then must too.
  // The transform keeps dot products, is its own inverse, and spreads an outlier over its group, so that
  // weights and inputs both quantise with less loss.
  bool rotated = false;

  MatrixLayout Sized(int new_rows, int new_cols) const {
    MatrixLayout sized = *this;
    sized.rows = new_rows;
    sized.cols = new_cols;
    return sized;
  }

  constexpr int panels() const { return CeilDiv(rows, kPanelRows); }
  constexpr int word_cols() const { return 32 / BitsOf(encoding); }
  constexpr int padded_cols() const { return RoundUp(cols, rotated ? kRotatedCols : kMinGroupCols); }
  constexpr int groups() const { return HasScales(encoding) ? CeilDiv(padded_cols(), group_cols) : 0; }

  constexpr int scale_bytes() const { return kPanelRows * static_cast<int>(SizeOf(scale_type)); }
  constexpr int header_bytes() const { return scale_bytes() + (has_zeros ? kPanelRows : 0); }
  constexpr std::int64_t panel_bytes() const {
    return std::int64_t{padded_cols() / word_cols()} * kLineBytes + groups() * header_bytes();
  }
  constexpr std::int64_t bytes() const { return panels() * panel_bytes(); }

  bool operator==(const MatrixLayout&) const = default;
};

// How far Precision::kAuto may round a matrix's inputs.
enum class InputRounding : std::uint8_t {
  kFast,  // To what the device multiplies fastest: BF16 for float weights, 8 bits for integer ones.
  kFine,  // To BF16 for float weights, 16 bits for int8 ones, and 8 bits for 4-bit ones.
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

}  // namespace moiety
