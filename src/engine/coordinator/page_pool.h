#pragma once

#include <cstdint>
#include <vector>

#include "base/arithmetic.h"
#include "ops/attention.h"

namespace moiety {

// The free KV pages of one replica. The page freed last is used first, so the memory that a rank ever
// touches follows its peak load and not its capacity.
class PagePool {
 public:
  explicit PagePool(int pages) {
    for (int page = pages - 1; page >= 0; --page) free_.push_back(page);
  }

  bool CanCover(const std::vector<std::int32_t>& table, int tokens) const {
    return CeilDiv(tokens, kPageTokens) - Count(table) <= Count(free_);
  }

  // Grows a page table to hold `tokens`, which CanCover must allow.
  void Cover(std::vector<std::int32_t>& table, int tokens) {
    for (; Count(table) * kPageTokens < tokens; free_.pop_back()) table.push_back(free_.back());
  }

  void Free(std::vector<std::int32_t>& table) {
    free_.insert(free_.end(), table.rbegin(), table.rend());
    table.clear();
  }

 private:
  std::vector<std::int32_t> free_;
};

}  // namespace moiety
