#pragma once

#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"
#include "moiety/ep.h"
#include "ops/cpu/kernels.h"

// What the library's parts share: checks of the caller's arrays, and the layout and summing of rows.

namespace moiety::ep {

inline constexpr int kMaxHidden = 1 << 24;
inline constexpr int kMaxExpertCount = 1 << 20;
inline constexpr int kMaxTopK = 1 << 12;
inline constexpr int kMaxRows = 1 << 24;
inline constexpr int kWordBytes = 4;  // The size of one word of scales.

DType TypeOf(Element element);
const cpu::WireKernels& Kernels();

// The Require functions throw InvalidArgumentError.
void RequireRange(std::string_view name, std::int64_t value, std::int64_t min, std::int64_t max);
void RequireSize(std::string_view name, std::size_t size, std::int64_t expected);
void RequireRoom(std::string_view name, std::size_t size, std::int64_t needed);
void RequireSummable(Element element);
void RequireExpertIds(std::span<const std::int64_t> ids, int top_k, int experts);

inline void CopyBytes(const void* source, std::int64_t bytes, void* target) {
  Kernels().copy(source, bytes, target);
}

// A cursor that cuts a message into arrays. Writer and reader take the same arrays in the same order.
class MessageCursor {
 public:
  explicit MessageCursor(Bytes message) : message_(message) {}

  template <class T>
  std::span<T> Take(std::int64_t count) {
    const std::int64_t first = used_;
    if (count < 0 || count > (std::ssize(message_) - first) / std::int64_t{sizeof(T)}) {
      Fail<InvalidArgumentError>("a message needs more than the buffer's {}",
                                 FormatBytes(std::ssize(message_)));
    }
    used_ = RoundUp<std::int64_t>(first + count * sizeof(T), 64);
    return {reinterpret_cast<T*>(message_.data() + first), static_cast<std::size_t>(count)};
  }

 private:
  Bytes message_;
  std::int64_t used_ = 0;
};

// An accumulator for the weighted sum of rows that are added one at a time.
class RowSum {
 public:
  void Add(const void* row, float weight) {
    rows_.push_back(row);
    weights_.push_back(weight);
  }

  // Writes the sum to `out`, and starts a new sum.
  void Write(Element element, int cols, void* out) {
    kernels_.weighted_sum(rows_.data(), weights_.data(), Count(rows_), TypeOf(element), cols, out);
    rows_.clear();
    weights_.clear();
  }

 private:
  const cpu::WireKernels& kernels_ = Kernels();
  std::vector<const void*> rows_;
  std::vector<float> weights_;
};

}  // namespace moiety::ep
