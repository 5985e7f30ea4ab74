#pragma once

#include <algorithm>

#include "base/arithmetic.h"

// Ranges of indices, and even splits of them.

namespace moiety {

// A range of consecutive indices.
struct Range {
  int first = 0;
  int count = 0;

  constexpr int end() const { return first + count; }
  // Scales the range, for example from heads to their columns.
  Range operator*(int factor) const { return {first * factor, count * factor}; }
  bool operator==(const Range&) const = default;
};

// Returns the item whose `tasks` include `task`. The items' ranges must follow each other, and one include
// it.
template <class Items>
auto& OwnerOfTask(const Items& items, int task) {
  return *std::ranges::upper_bound(items, task, {}, [](const auto& item) { return item.tasks.end(); });
}

// One of several near-equal parts.
struct Split {
  int part = 0;
  int parts = 1;

  // Returns this part's share of [0, size). Cuts fall on multiples of `granule`. The first parts are the
  // longer ones, and the last may be empty.
  Range Of(int size, int granule = 1) const {
    const int granules = CeilDiv(size, granule);
    const auto start = [&](int i) {
      return std::min(size, granule * (i * (granules / parts) + std::min(i, granules % parts)));
    };
    return {start(part), start(part + 1) - start(part)};
  }
};

}  // namespace moiety
