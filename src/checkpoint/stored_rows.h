#pragma once

#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"

namespace moiety {

// Names some rows of a weight matrix, and the shape that its tensor must have.
struct RowsOf {
  std::string name;
  Shape shape;  // [rows, cols], or [matrices, rows, cols] for fused experts.
  int matrix = 0;
  int first_row = 0;
  int rows = 0;

  static RowsOf All(std::string name, int rows, int cols) {
    return {std::move(name), {rows, cols}, 0, 0, rows};
  }
};

// Reads such rows, with their scales if they are FP8. Row numbers count from the first of them.
class StoredRows {
 public:
  // Checks the type and the shape of the tensor and of its scales.
  StoredRows(Checkpoint& checkpoint, const RowsOf& rows);

  DType dtype() const { return values_.dtype; }
  int rows() const { return rows_; }
  int cols() const { return cols_; }
  // Zero unless the rows are FP8.
  int group_cols() const { return block_.cols; }
  int groups() const;
  // The largest number that cuts the rows into runs which each share their scales.
  int group_rows() const;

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
  int first_row_;
  int rows_;
  int cols_;
};

}  // namespace moiety
