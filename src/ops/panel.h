#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/matrix.h"

// Packing, quantising and unpacking panels of weights, in host memory.

namespace moiety {

// The 16 rows of a panel before they are packed. A code of 4 bits takes a byte here.
class PanelRows {
 public:
  // Starts a panel of this layout, with every weight zero. Reuses the memory of the last panel.
  void Reset(const MatrixLayout& layout);

  std::byte* codes(int row) { return codes_.data() + row * row_bytes_; }
  // Returns a row's scales, one for each group. The layout's scale type must hold them exactly.
  float* scales(int row) { return scales_.data() + row * layout_.groups(); }
  std::uint8_t* zeros(int row) { return zeros_.data() + row * layout_.groups(); }

  void Pack(std::byte* panel) const;

 private:
  MatrixLayout layout_;
  std::int64_t row_bytes_ = 0;
  std::vector<std::byte> codes_;
  std::vector<float> scales_;
  std::vector<std::uint8_t> zeros_;
};

// Returns the layout, with no rows or columns yet, of weights that are quantised to kInt8, kInt4 or kFp8
// while they load. Integer weights get smaller groups unless `rounding` is kFast.
MatrixLayout QuantizedLayout(Encoding encoding, InputRounding rounding = InputRounding::kFast);

// Quantises a packed panel of kF32 or kBF16 to a layout from QuantizedLayout. The source must be padded to as
// many columns as that layout.
void QuantizePanel(Encoding from, const std::byte* floats, const MatrixLayout& layout, std::byte* panel);

// Dequantises codes that are laid out as in PanelRows. The float encodings ignore `scale`, and only the
// integer ones use `zero`.
void Decode(Encoding encoding, const std::byte* codes, int count, float scale, int zero, float* values);

// Dequantises one row of a packed panel, padding included. The row of a rotated matrix stays rotated.
void UnpackRow(const MatrixLayout& layout, const std::byte* panel, int row, float* values);

}  // namespace moiety
