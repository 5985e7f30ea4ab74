#pragma once

#include <numeric>
#include <string>

#include "base/split.h"
#include "checkpoint/checkpoint.h"

namespace moiety {

// Names some rows of a weight matrix, or some columns of them, and the shape that its tensor must have.
struct RowsOf {
  std::string name;
  Shape shape;  // [rows, cols], or [matrices, rows, cols] for fused experts.
  int matrix = 0;
  Range rows;
  Range cols;

  static RowsOf All(std::string name, int rows, int cols) {
    return {std::move(name), {rows, cols}, 0, {0, rows}, {0, cols}};
  }
  static RowsOf Stacked(std::string name, int matrices, int matrix, int rows, int cols) {
    return {std::move(name), {matrices, rows, cols}, matrix, {0, rows}, {0, cols}};
  }

  // Both count within what has been chosen so far.
  RowsOf Rows(Range range) const {
    return {name, shape, matrix, {rows.first + range.first, range.count}, cols};
  }
  RowsOf Cols(Range range) const {
    return {name, shape, matrix, rows, {cols.first + range.first, range.count}};
  }
};

// Reads such rows, with their scales if they are FP8. Row numbers count from the first of them.
class StoredRows {
 public:
  // Checks the type and the shape of the tensor and of its scales.
  StoredRows(Checkpoint& checkpoint, const RowsOf& rows);

  DType dtype() const { return values_.dtype; }
  int rows() const { return rows_.count; }
  int cols() const { return cols_.count; }
  // The largest numbers that cut the rows and the columns into runs which each share their scales. Zero
  // unless the rows are FP8.
  int group_rows() const { return block_.rows == 0 ? 0 : std::gcd(block_.rows, rows_.first); }
  int group_cols() const { return block_.cols == 0 ? 0 : std::gcd(block_.cols, cols_.first); }
  int groups() const { return block_.cols == 0 ? 0 : CeilDiv(cols(), group_cols()); }

  // `scales` gets [count][groups()].
  void Read(int first, int count, void* values, float* scales) const;
  void ReadWidened(int first, int count, float* values) const;

 private:
  void ReadScales(int first, int count, float* scales) const;

  StoredTensor values_;
  StoredTensor scales_;
  ScaleBlock block_;
  int matrix_;
  int matrix_rows_;
  int matrix_cols_;
  Range rows_;
  Range cols_;
};

}  // namespace moiety
