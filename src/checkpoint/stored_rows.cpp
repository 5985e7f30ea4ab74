#include "checkpoint/stored_rows.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/arithmetic.h"

namespace moiety {

StoredRows::StoredRows(Checkpoint& checkpoint, const RowsOf& rows)
    : values_(checkpoint.Require(rows.name, rows.shape, Checkpoint::Accept::kFloatsOrFp8)),
      matrix_(rows.matrix),
      matrix_rows_(static_cast<int>(rows.shape.end()[-2])),
      matrix_cols_(static_cast<int>(rows.shape.back())),
      rows_(rows.rows),
      cols_(rows.cols) {
  if (dtype() != DType::kF8E4M3) return;
  if (!checkpoint.fp8_block()) values_.Reject("is F8_E4M3, but config.json has no quantization_config");
  block_ = *checkpoint.fp8_block();
  Shape shape = rows.shape;
  shape.end()[-2] = CeilDiv(matrix_rows_, block_.rows);
  shape.back() = CeilDiv(matrix_cols_, block_.cols);
  // In spite of the name, the weights are multiplied by it.
  scales_ = checkpoint.Require(rows.name + "_scale_inv", shape, Checkpoint::Accept::kFloats);
}

void StoredRows::Read(int first, int count, void* values, float* scales) const {
  const std::int64_t elements = std::int64_t{count} * cols();
  const std::int64_t start = (std::int64_t{matrix_} * matrix_rows_ + rows_.first + first) * matrix_cols_;
  if (cols() == matrix_cols_) {
    values_.Read(start, elements, values);
  } else {
    for (std::int64_t row = 0; row < count; ++row) {
      values_.Read(start + row * matrix_cols_ + cols_.first, cols(),
                   static_cast<std::byte*>(values) + row * cols() * SizeOf(dtype()));
    }
  }
  if (dtype() != DType::kF8E4M3) return;
  // The kernels would read a NaN code as 480.
  const auto* codes = static_cast<const std::uint8_t*>(values);
  std::uint8_t largest = 0;
  for (std::int64_t i = 0; i < elements; ++i) largest = std::max<std::uint8_t>(largest, codes[i] & 0x7F);
  if (IsNanF8E4M3(largest)) values_.Reject("holds a NaN");
  ReadScales(first, count, scales);
}

void StoredRows::ReadScales(int first, int count, float* scales) const {
  thread_local std::vector<float> blocks;
  blocks.resize(scales_.shape.back());
  for (int i = 0; i < count; ++i) {
    const int row = rows_.first + first + i;
    if (i == 0 || row % block_.rows == 0) {
      const std::int64_t block_row = matrix_ * scales_.shape.end()[-2] + row / block_.rows;
      scales_.ReadWidened(block_row * Count(blocks), Count(blocks), blocks.data());
      if (!std::ranges::all_of(blocks, [](float scale) { return std::isfinite(scale); })) {
        scales_.Reject("holds a scale that is not finite");
      }
    }
    for (int col = cols_.first, step = group_cols(); col < cols_.end(); col += step) {
      *scales++ = blocks[col / block_.cols];
    }
  }
}

void StoredRows::ReadWidened(int first, int count, float* values) const {
  thread_local std::vector<std::byte> stored;
  thread_local std::vector<float> scales;
  const std::int64_t elements = std::int64_t{count} * cols();
  const int step = group_cols();
  stored.resize(elements * SizeOf(dtype()));
  scales.resize(std::int64_t{count} * groups());
  Read(first, count, stored.data(), scales.data());
  Widen(stored.data(), dtype(), elements, values);
  const float* scale = scales.data();
  for (int row = 0; row < count && step > 0; ++row, values += cols()) {
    for (int start = 0; start < cols(); start += step, ++scale) {
      for (int col = start; col < std::min(start + step, cols()); ++col) values[col] *= *scale;
    }
  }
}

}  // namespace moiety
