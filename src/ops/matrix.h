#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/tensor.h"

// Packed weights. A matrix is cut into panels of 16 output rows, and within a panel the row varies
// fastest. A vector lane is then one output: it sums over the inputs in order, with no horizontal step, so
// its bits cannot depend on the tile or the thread that computed it.
//
//   F32, F16, BF16   [col][row]
//   F8_E4M3          per group of columns: 16 fp32 scales, then [col][row]. The last group may be short.
//   I8               per group of 64 columns: an Int8Group. The last group is padded with zeros.

namespace moiety {

inline constexpr int kPanelRows = 16;
inline constexpr int kInt8GroupCols = 64;

struct Int8Group {
  std::uint16_t scales[kPanelRows];  // BF16.
  // Two neighbouring columns sit side by side, as a pairwise multiply-add wants them.
  std::int8_t pairs[kInt8GroupCols / 2][kPanelRows][2];
};

struct MatrixLayout {
  DType dtype = DType::kF32;
  int rows = 0;        // Outputs.
  int cols = 0;        // Inputs.
  int group_cols = 0;  // Columns per scale, for F8_E4M3.

  int panels() const { return CeilDiv(rows, kPanelRows); }
  std::int64_t bytes() const { return panels() * panel_bytes(); }

  std::int64_t panel_bytes() const {
    if (dtype == DType::kI8) return CeilDiv(cols, kInt8GroupCols) * std::int64_t{sizeof(Int8Group)};
    const int scales = dtype == DType::kF8E4M3 ? CeilDiv(cols, group_cols) : 0;
    return kPanelRows * (cols * SizeOf(dtype) + scales * SizeOf(DType::kF32));
  }
};

struct Matrix : MatrixLayout {
  DeviceBytes data;
};

// down(silu(gate x) * up x): an expert, or a dense feed-forward block.
struct Ffn {
  Matrix gate;
  Matrix up;
  Matrix down;
};

// Packs one panel in host memory. `values` holds 16 whole rows in the layout's dtype, except that I8 is
// quantised from fp32 rows. `scales` is [16][groups], for F8_E4M3 only.
void PackPanel(const MatrixLayout& layout, const void* values, const float* scales, std::byte* panel);

// Reads one row of a packed panel back, exactly.
void UnpackRow(const MatrixLayout& layout, const std::byte* panel, int row, float* values);

}  // namespace moiety
