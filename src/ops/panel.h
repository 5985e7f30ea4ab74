#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/matrix.h"

// Packing, quantising and unpacking panels of weights, in host memory.

namespace moiety {

// One row of a matrix before it is packed, with a byte for each code of up to 8 bits. Only the tables that
// its layout has are used. The layout's scale type must hold the scales and the minimums exactly.
struct CodedRow {
  std::uint8_t* codes = nullptr;
  // By group.
  float* scales = nullptr;
  float* mins = nullptr;
  std::uint8_t* zeros = nullptr;
  // By subgroup. SubScales::kNibbles has both factors in `sub_scales`.
  std::uint8_t* sub_scales = nullptr;
  std::uint8_t* sub_mins = nullptr;

  // Writes the row's first `cols` weights. The row of a rotated matrix stays rotated.
  void Dequantize(const MatrixLayout& layout, int cols, float* values) const;
};

// The 16 rows of a panel before they are packed. In each table, a row directly follows the one before.
class PanelRows {
 public:
  // What may be read past the end of each table.
  static constexpr int kSlackBytes = 64;

  // Returns the bytes of a row's codes.
  static std::int64_t CodeBytes(const MatrixLayout& layout) {
    return std::int64_t{layout.padded_cols()} * CeilDiv(BitsOf(layout.encoding), 8);
  }

  // Starts a panel of this layout, with every weight zero. Reuses the memory of the last panel.
  void Reset(const MatrixLayout& layout, int rows = kPanelRows);
  // As Reset, for a caller that writes every code, also of the padding.
  void ResetTables(const MatrixLayout& layout, int rows = kPanelRows);

  CodedRow operator[](int row);
  std::byte* codes(int row) { return codes_.data() + row * row_bytes_; }

  void Pack(std::byte* panel);

 private:
  MatrixLayout layout_;
  std::int64_t row_bytes_ = 0;
  int groups_ = 0;
  int subgroups_ = 0;
  std::vector<std::byte> codes_;
  std::vector<float> scales_;
  std::vector<float> mins_;
  std::vector<std::uint8_t> zeros_;
  std::vector<std::uint8_t> sub_scales_;
  std::vector<std::uint8_t> sub_mins_;
};

// Returns the layout, with no rows or columns yet, of weights that are quantised to `encoding` while they
// load. Integer weights get smaller groups unless `rounding` is kFast.
MatrixLayout QuantizedLayout(Encoding encoding, InputRounding rounding = InputRounding::kFast);

// Quantises a packed panel of kF32 or kBF16 to a layout from QuantizedLayout. The source must be padded to as
// many columns as that layout.
void QuantizePanel(Encoding from, const std::byte* floats, const MatrixLayout& layout, std::byte* panel);

// Dequantises one row of a packed panel, padding included. The row of a rotated matrix stays rotated.
void UnpackRow(const MatrixLayout& layout, const std::byte* panel, int row, float* values);

}  // namespace moiety
