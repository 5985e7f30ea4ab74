#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

// Views of device memory. They own nothing and offer no element access: only code in ops/ and transport/
// may call `address()`, so everything above runs unchanged when the memory is a GPU's.

namespace moiety {

// A view of activations, shaped [rows, heads, cols], with contiguous columns. A plain matrix has one head.
class Tensor {
 public:
  Tensor() = default;
  Tensor(void* address, DType dtype, int rows, int cols)
      : address_(static_cast<std::byte*>(address)),
        row_bytes_(RowBytes(dtype, cols)),
        rows_(rows),
        cols_(cols),
        dtype_(dtype) {}

  DType dtype() const { return dtype_; }
  int rows() const { return rows_; }
  int heads() const { return heads_; }
  int cols() const { return cols_; }
  bool empty() const { return rows_ == 0 || cols_ == 0; }
  std::int64_t row_bytes() const { return row_bytes_; }
  std::int64_t head_bytes() const { return head_bytes_; }

  Tensor Rows(int first, int count) const {
    Tensor view = *this;
    view.address_ += first * row_bytes_;
    view.rows_ = count;
    return view;
  }
  Tensor FirstRows(int count) const { return Rows(0, count); }

  // Returns a range of columns within every head. Not for the scaled types.
  Tensor Cols(int first, int count) const {
    Tensor view = *this;
    view.address_ += first * SizeOf(dtype_);
    view.cols_ = count;
    return view;
  }

  // Reshapes [rows, heads * n] to [rows, heads, n].
  Tensor SplitHeads(int heads) const {
    Tensor view = *this;
    view.heads_ = heads;
    view.cols_ = cols_ / heads;
    view.head_bytes_ = view.cols_ * SizeOf(dtype_);
    return view;
  }

  template <class T = std::byte>
  T* address(std::int64_t row = 0, int head = 0) const {
    return reinterpret_cast<T*>(address_ + row * row_bytes_ + head * head_bytes_);
  }

 private:
  std::byte* address_ = nullptr;
  std::int64_t row_bytes_ = 0;
  std::int64_t head_bytes_ = 0;
  int rows_ = 0;
  int heads_ = 1;
  int cols_ = 0;
  DType dtype_ = DType::kF32;
};

// A view of an array in device memory: indices, counts, descriptors or bytes.
template <class T>
class DeviceSpan {
 public:
  DeviceSpan() = default;
  DeviceSpan(T* address, std::int64_t size) : address_(address), size_(size) {}

  constexpr std::int64_t size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  DeviceSpan Slice(std::int64_t first, std::int64_t count) const { return {address_ + first, count}; }
  DeviceSpan First(std::int64_t count) const { return {address_, count}; }

  constexpr T* address() const { return address_; }

 private:
  T* address_ = nullptr;
  std::int64_t size_ = 0;
};

using DeviceBytes = DeviceSpan<std::byte>;
using DeviceInts = DeviceSpan<std::int32_t>;

// Returns a view of the rows that start at `offset`.
inline Tensor TensorAt(DeviceBytes bytes, std::int64_t offset, DType dtype, int rows, int cols) {
  return {bytes.address() + offset, dtype, rows, cols};
}

}  // namespace moiety
