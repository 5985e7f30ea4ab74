#include "engine/coordinator/block_pool.h"

#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace moiety {

void BlockPool::AppendBlocks(CacheItem item, std::vector<std::int32_t>& blocks) const {
  for (std::int32_t block = item; block != kNoItem; block = blocks_[block].next) blocks.push_back(block);
}

// Freed blocks come before fresh ones, so a rank touches no more memory than its load and its cache need.
CacheItem BlockPool::Allocate(int blocks, FunctionRef<void(CacheItem)> on_evict) {
  if (blocks > available()) Fail("the cache has {} blocks left, and was asked for {}", available(), blocks);
  while (Count(free_) + capacity_ - Count(blocks_) < blocks) {
    std::list<CacheItem>& victims = idle_.empty() ? protected_ : idle_;
    const CacheItem evicted = victims.front();
    victims.pop_front();
    on_evict(evicted);
    Free(evicted);
  }
  CacheItem item = kNoItem;
  ++allocations_;
  for (int i = 0; i < blocks; ++i) {
    if (free_.empty()) {
      free_.push_back(Count(blocks_));
      blocks_.emplace_back();
    }
    blocks_[free_.back()] = {.next = item, .allocation = allocations_, .length = i + 1, .users = 1};
    item = free_.back();
    free_.pop_back();
  }
  used_ += blocks;
  return item;
}

void BlockPool::Ref(CacheItem item) {
  Block& first = blocks_[item];
  if (first.users++ > 0) return;
  used_ += first.length;
  (std::exchange(first.is_protected, false) ? protected_ : idle_).erase(first.idle);
}

bool BlockPool::Unref(CacheItem item, bool protects) {
  Block& first = blocks_[item];
  if (--first.users > 0) return false;
  used_ -= first.length;
  if (first.is_kept) {
    std::list<CacheItem>& list = protects ? protected_ : idle_;
    first.is_protected = protects;
    first.idle = list.insert(list.end(), item);
  } else {
    Free(item);
  }
  return !first.is_kept;
}

void BlockPool::Unprotect(CacheItem item) {
  if (std::exchange(blocks_[item].is_protected, false))
    idle_.splice(idle_.end(), protected_, blocks_[item].idle);
}

}  // namespace moiety
