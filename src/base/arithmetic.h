#pragma once

#include <iterator>
#include <type_traits>

// Small integer helpers.

namespace moiety {

template <class T>
constexpr T CeilDiv(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T RoundUp(T value, std::type_identity_t<T> multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// Returns a container's size as an `int`. Counts of tokens, rows and ranks are `int` throughout; byte counts
// and strides are 64 bits wide.
template <class Container>
constexpr int Count(const Container& container) {
  return static_cast<int>(std::size(container));
}

}  // namespace moiety
