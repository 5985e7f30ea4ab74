#pragma once

#include <string>
#include <vector>

#include "checkpoint/grid.h"

namespace moiety {

// Names some rows of a weight matrix, or some columns of them, and the shape that it must have.
struct WeightSlice {
  std::string name;  // Of the tensor that it would be, unquantised.
  Shape shape;       // [rows, cols], or [matrices, rows, cols] for fused experts.
  int matrix = 0;
  Range rows;
  Range cols;
  int row_step = 1;
  bool transposed = false;  // If it is stored as floats, the last two axes are swapped.
  bool has_bias = false;

  static WeightSlice All(std::string name, int rows, int cols) {
    return {std::move(name), {rows, cols}, 0, {0, rows}, {0, cols}};
  }
  static WeightSlice Stacked(std::string name, int matrices, int matrix, int rows, int cols) {
    return {std::move(name), {matrices, rows, cols}, matrix, {0, rows}, {0, cols}};
  }

  // These count within what has been chosen so far.
  WeightSlice Rows(Range range, int step = 1) const {
    WeightSlice part = *this;
    part.rows = {Row(range.first), range.count};
    part.row_step *= step;
    return part;
  }
  WeightSlice Cols(Range range) const {
    WeightSlice part = *this;
    part.cols = {cols.first + range.first, range.count};
    return part;
  }
  WeightSlice WithBias(bool bias) const {
    WeightSlice part = *this;
    part.has_bias = bias;
    return part;
  }

  int Row(int index) const { return rows.first + index * row_step; }
  // A tensor of the same module: "MODULE.part", or "NAME_part" for fused experts.
  std::string Beside(std::string_view part) const;
};

// A whole matrix in any format, as tables:
// weight[r][c] = scales[r / block_rows][g] * (codes[r][c] - zeros[r / block_rows][g]) * smoothing[c],
// where g is the column's group.
struct StoredMatrix {
  // Finds the matrix's format, and checks the type and the shape of each of its tensors.
  static StoredMatrix Find(Checkpoint& checkpoint, const WeightSlice& rows);

  Encoding encoding = Encoding::kF32;
  int rows = 0;
  int cols = 0;
  int block_rows = 1;
  int group_cols = 0;

  Grid codes;
  Grid scales;
  Grid zeros;
  Grid smoothing;
  // Added to what is stored, modulo the encoding's range, to give the codes of ops/matrix.h.
  int code_shift = 0;
  int zero_shift = 0;
  std::vector<int> group_of_col;  // Empty: c / group_cols.
};

}  // namespace moiety
