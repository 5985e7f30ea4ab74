#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/matrix.h"

// Making and reading packed panels, in host memory.

namespace moiety {

// The 16 rows of a panel before they are packed. A code of 4 bits takes a byte here.
class PanelRows {
 public:
  // Makes every weight zero. It keeps its memory from panel to panel.
  void Reset(const MatrixLayout& layout);

  std::byte* codes(int row) { return codes_.data() + row * row_bytes_; }
  // By group. The layout's type must hold them exactly.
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

// For weights that are rounded to kInt8, kInt4 or kFp8 while they load. It has no size yet. Where the
// inputs are to be fine, so are the groups.
MatrixLayout QuantizedLayout(Encoding encoding, InputRounding rounding = InputRounding::kFast);

// Rounds a packed panel of kF32 or kBF16 to one of QuantizedLayout's, whose padded columns it must have.
void QuantizePanel(Encoding from, const std::byte* floats, const MatrixLayout& layout, std::byte* panel);

// values = scale * what the codes stand for. They are as PanelRows holds them.
void Decode(Encoding encoding, const std::byte* codes, int count, float scale, int zero, float* values);

// Reads one row of a packed panel back, with its padding, and still rotated if it is.
void UnpackRow(const MatrixLayout& layout, const std::byte* panel, int row, float* values);

}  // namespace moiety
