#include "ops/matrix.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace moiety {
namespace {

constexpr int kScaleBytes = kPanelRows * sizeof(float);

template <class T>
void Interleave(const void* values, int stride, int first_col, int cols, std::byte* panel) {
  const T* source = static_cast<const T*>(values) + first_col;
  T* target = reinterpret_cast<T*>(panel);
  // In blocks, since 16 rows a power of two apart would evict each other from an 8-way cache.
  constexpr int kBlock = 64;
  for (int block = 0; block < cols; block += kBlock) {
    const int end = std::min(block + kBlock, cols);
    for (int row = 0; row < kPanelRows; ++row) {
      for (int col = block; col < end; ++col) target[col * kPanelRows + row] = source[row * stride + col];
    }
  }
}

void PackFp8(const MatrixLayout& layout, const void* values, const float* scales, std::byte* panel) {
  const int groups = CeilDiv(layout.cols, layout.group_cols);
  for (int group = 0; group < groups; ++group) {
    const int first = group * layout.group_cols;
    const int cols = std::min(layout.group_cols, layout.cols - first);
    Interleave<float>(scales, groups, group, 1, panel);
    Interleave<std::uint8_t>(values, layout.cols, first, cols, panel + kScaleBytes);
    panel += kScaleBytes + cols * kPanelRows;
  }
}

// Written so that compilers vectorise it: it runs once for every weight of a model.
void QuantizeGroup(const float* source, int cols, int row, Int8Group& group) {
  float values[kInt8GroupCols] = {};
  std::copy_n(source, cols, values);
  std::int32_t largest = 0;
  for (const float value : values)
    largest = std::max(largest, std::bit_cast<std::int32_t>(value) & 0x7FFFFFFF);

  // Rounded up, so that no value exceeds 127 steps of the scale as it is stored.
  const float step = std::max(std::bit_cast<float>(largest) / 127, 0x1p-120F);
  group.scales[row] = static_cast<std::uint16_t>((std::bit_cast<std::uint32_t>(step) + 0xFFFF) >> 16);
  const float inverse = 1 / FromBF16(group.scales[row]);

  std::int8_t steps[kInt8GroupCols];
  for (int col = 0; col < kInt8GroupCols; ++col) {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    steps[col] = static_cast<std::int8_t>(std::bit_cast<std::int32_t>(values[col] * inverse + 0x1.8p23F));
  }
  for (int pair = 0; pair < kInt8GroupCols / 2; ++pair)
    std::memcpy(group.pairs[pair][row], steps + 2 * pair, 2);
}

void PackInt8(const MatrixLayout& layout, const float* values, Int8Group* groups) {
  for (int row = 0; row < kPanelRows; ++row, values += layout.cols) {
    for (int col = 0; col < layout.cols; col += kInt8GroupCols) {
      QuantizeGroup(values + col, std::min(kInt8GroupCols, layout.cols - col), row,
                    groups[col / kInt8GroupCols]);
    }
  }
}

float UnpackValue(const MatrixLayout& layout, const std::byte* panel, int row, int col) {
  if (layout.dtype == DType::kI8) {
    const Int8Group& group = reinterpret_cast<const Int8Group*>(panel)[col / kInt8GroupCols];
    const std::int8_t steps = group.pairs[col % kInt8GroupCols / 2][row][col % 2];
    return FromBF16(group.scales[row]) * steps;
  }
  float scale = 1;
  if (layout.dtype == DType::kF8E4M3) {
    panel += col / layout.group_cols * (kScaleBytes + layout.group_cols * kPanelRows);
    scale = reinterpret_cast<const float*>(panel)[row];
    panel += kScaleBytes;
    col %= layout.group_cols;
  }
  float value = 0;
  Widen(panel + (col * kPanelRows + row) * SizeOf(layout.dtype), layout.dtype, 1, &value);
  return value * scale;
}

}  // namespace

void PackPanel(const MatrixLayout& layout, const void* values, const float* scales, std::byte* panel) {
  switch (layout.dtype) {
    case DType::kF32:
      return Interleave<float>(values, layout.cols, 0, layout.cols, panel);
    case DType::kF16:
    case DType::kBF16:
      return Interleave<std::uint16_t>(values, layout.cols, 0, layout.cols, panel);
    case DType::kF8E4M3:
      return PackFp8(layout, values, scales, panel);
    case DType::kI8:
      return PackInt8(layout, static_cast<const float*>(values), reinterpret_cast<Int8Group*>(panel));
  }
}

void UnpackRow(const MatrixLayout& layout, const std::byte* panel, int row, float* values) {
  for (int col = 0; col < layout.cols; ++col) values[col] = UnpackValue(layout, panel, row, col);
}

}  // namespace moiety
