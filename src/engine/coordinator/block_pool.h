#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <vector>

#include "base/function_ref.h"

namespace moiety {

// A page or a state in a replica's cache: a chain of blocks, named by its first.
using CacheItem = std::int32_t;
inline constexpr CacheItem kNoItem = -1;

// The blocks of one replica's cache, handed out as reference-counted items.
//
// An item without users is freed, unless it is marked as cached. It is then idle until its room is needed.
class BlockPool {
 public:
  // The order in which idle items make room: all that are kSpare before any that is kWanted, and within each
  // the least recently used first.
  enum class Worth { kSpare, kWanted };

  explicit BlockPool(int capacity) : capacity_(capacity) {}

  int used() const { return used_; }
  // Returns the blocks that are free or idle.
  int available() const { return capacity_ - used_; }
  bool IsIdle(CacheItem item) const { return blocks_[item].users == 0; }
  void AppendBlocks(CacheItem item, std::vector<std::int32_t>& blocks) const;

  // Returns a new item with one user. Calls `on_evict` for each idle item that it frees to make room.
  CacheItem Allocate(int blocks, FunctionRef<void(CacheItem)> on_evict);
  void MarkCached(CacheItem item) { blocks_[item].is_cached = true; }
  void Ref(CacheItem item);
  void Unref(CacheItem item, Worth worth = Worth::kWanted);

 private:
  // A block. Apart from `next`, only an item's first has fields that count.
  struct Block {
    std::int32_t next = kNoItem;
    int length = 0;
    int users = 0;
    bool is_cached = false;
    Worth worth = Worth::kSpare;  // The highest that it has been given since it was allocated.
    std::list<CacheItem>::iterator idle;
  };

  std::list<CacheItem>& IdleList(Worth worth) { return idle_.at(static_cast<int>(worth)); }
  void Free(CacheItem item);

  int capacity_;
  int used_ = 0;
  std::vector<Block> blocks_;  // Those that have ever been used.
  std::vector<std::int32_t> free_;
  std::array<std::list<CacheItem>, 2> idle_;  // By Worth.
};

}  // namespace moiety
