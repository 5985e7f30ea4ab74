#include "checkpoint/stored_rows.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/arithmetic.h"

namespace moiety {

StoredRows::StoredRows(Checkpoint& checkpoint, const RowsOf& rows)
    : values_(checkpoint.Require(rows.name, rows.shape, Checkpoint::Accept::kFloatsOrFp8)),
      matrix_(rows.matrix),
      matrix_rows_(static_cast<int>(rows.shape.end()[-2])),
      first_row_(rows.first_row),
      rows_(rows.rows),
      cols_(static_cast<int>(rows.shape.back())) {
  if (dtype() != DType::kF8E4M3) return;
  if (!checkpoint.fp8_block()) values_.Reject("is F8_E4M3, but config.json has no quantization_config");
  block_ = *checkpoint.fp8_block();
  Shape shape = rows.shape;
  shape.end()[-2] = CeilDiv(matrix_rows_, block_.rows);
  shape.back() = groups();
  // In spite of the name, the weights are multiplied by it.
  scales_ = checkpoint.Require(rows.name + "_scale_inv", shape, Checkpoint::Accept::kFloats);
}

int StoredRows::groups() const { return block_.cols == 0 ? 0 : CeilDiv(cols_, block_.cols); }

int StoredRows::group_rows() const { return std::gcd(block_.rows, first_row_); }

void StoredRows::Read(int first, int count, void* values, float* scales) const {
  const std::int64_t elements = std::int64_t{count} * cols_;
  values_.Read((std::int64_t{matrix_} * matrix_rows_ + first_row_ + first) * cols_, elements, values);
  if (dtype() != DType::kF8E4M3) return;
  // The kernels would read a NaN code as 480.
  const auto* codes = static_cast<const std::uint8_t*>(values);
  std::uint8_t largest = 0;
  for (std::int64_t i = 0; i < elements; ++i) largest = std::max<std::uint8_t>(largest, codes[i] & 0x7F);
  if (IsNanF8E4M3(largest)) values_.Reject("holds a NaN");
  ReadScales(first, count, scales);
}

void StoredRows::ReadScales(int first, int count, float* scales) const {
  for (int i = 0; i < count; ++i, scales += groups()) {
    const int row = first_row_ + first + i;
    if (i > 0 && row % block_.rows != 0) {
      std::copy_n(scales - groups(), groups(), scales);
      continue;
    }
    const std::int64_t block_row =
        std::int64_t{matrix_} * CeilDiv(matrix_rows_, block_.rows) + row / block_.rows;
    scales_.ReadWidened(block_row * groups(), groups(), scales);
    if (!std::all_of(scales, scales + groups(), [](float scale) { return std::isfinite(scale); })) {
      scales_.Reject("holds a scale that is not finite");
    }
  }
}

void StoredRows::ReadWidened(int first, int count, float* values) const {
  thread_local std::vector<std::byte> stored;
  thread_local std::vector<float> scales;
  const std::int64_t elements = std::int64_t{count} * cols_;
  stored.resize(elements * SizeOf(dtype()));
  scales.resize(std::int64_t{count} * groups());
  Read(first, count, stored.data(), scales.data());
  Widen(stored.data(), dtype(), elements, values);
  for (int i = 0; i < count * groups(); ++i) {
    const int first_col = i % groups() * block_.cols;
    float* group = values + std::int64_t{i / groups()} * cols_ + first_col;
    for (int col = 0; col < std::min(block_.cols, cols_ - first_col); ++col) group[col] *= scales[i];
  }
}

}  // namespace moiety
