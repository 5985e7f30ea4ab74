#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/tensor.h"

namespace moiety {

// A bump allocator over one block of device memory. Nothing is freed piece by piece.
//
// An arena without a block only counts, and its views must not be used. Code that lays out memory runs
// once on such an arena to learn the size, so that a size is never worked out in a second place.
class Arena {
 public:
  Arena() = default;
  explicit Arena(DeviceBytes block) : block_(block), counting_(false) {}

  template <class T>
  DeviceSpan<T> Take(std::int64_t count) {
    const std::int64_t offset = used_;
    used_ += RoundUp<std::int64_t>(count * sizeof(T), kAlignment);
    if (counting_) return {nullptr, count};
    if (used_ > block_.size()) Fail("an arena of {} bytes was asked for {}", block_.size(), used_);
    return {reinterpret_cast<T*>(block_.address() + offset), count};
  }

  Tensor TakeTensor(DType dtype, int rows, int cols) {
    return {Take<std::byte>(rows * RowBytes(dtype, cols)).address(), dtype, rows, cols};
  }

  Tensor TakeFloats(int rows, int cols) { return TakeTensor(DType::kF32, rows, cols); }

  // Returns the bytes that `take` takes from an arena.
  template <class LayOut>
  static std::int64_t Measure(const LayOut& take) {
    Arena counter;
    take(counter);
    return counter.used();
  }

  std::int64_t used() const { return used_; }

 private:
  static constexpr std::int64_t kAlignment = 64;

  DeviceBytes block_;
  std::int64_t used_ = 0;
  bool counting_ = true;
};

}  // namespace moiety
