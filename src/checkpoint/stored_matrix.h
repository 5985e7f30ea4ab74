#pragma once

#include <string>
#include <vector>

#include "checkpoint/grid.h"

namespace moiety {

// A selection of rows and columns of a checkpoint's weight matrix, with the shape that the whole must have.
struct WeightSlice {
  std::string name;  // The name that the tensor has when it is not quantised.
  Shape shape;       // [rows, cols], or [matrices, rows, cols] for fused experts.
  int matrix = 0;    // The index among fused experts.
  Range rows;
  Range cols;
  int row_step = 1;
  bool transposed = false;  // The last two axes are swapped, if the matrix is stored as floats.
  bool has_bias = false;

  static WeightSlice All(std::string name, int rows, int cols) {
    return {std::move(name), {rows, cols}, 0, {0, rows}, {0, cols}};
  }
  static WeightSlice Stacked(std::string name, int matrices, int matrix, int rows, int cols) {
    return {std::move(name), {matrices, rows, cols}, matrix, {0, rows}, {0, cols}};
  }

  // Rows and Cols narrow the slice. Their ranges are relative to the current selection.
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
  // Returns the name of another tensor of the same module: "MODULE.part", or "NAME_part" for fused experts.
  std::string Beside(std::string_view part) const;
};

// A whole weight matrix of a checkpoint, in any format, described as grids:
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
  // The E4M3 factors of a scale, for each `subgroup_cols` columns of a row.
  Grid sub_scales;
  int subgroup_cols = 0;  // 0: there are no subgroups.
  bool scales_divide = false;

  const BlockType* blocks = nullptr;  // If set, the blocks of `codes.tensor` hold the scales too.

  Grid codes;
  Grid scales;
  Grid zeros;
  Grid smoothing;
  // Offsets that turn stored codes and zero points into those of ops/matrix.h, modulo the encoding's range.
  int code_shift = 0;
  int zero_shift = 0;
  std::vector<int> group_of_col;  // For activation order. If empty, column c is in group c / group_cols.
};

}  // namespace moiety
