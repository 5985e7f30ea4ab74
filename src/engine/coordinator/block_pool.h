#pragma once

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
// An item without users is freed, unless it has been marked to be kept. It is then idle until its room is
// needed. The least recently used goes first, but protected ones only after all others.
class BlockPool {
 public:
  explicit BlockPool(int capacity) : capacity_(capacity) {}

  int used() const { return used_; }
  // Returns the blocks that are free or idle.
  int available() const { return capacity_ - used_; }
  bool IsIdle(CacheItem item) const { return blocks_[item].users == 0; }
  void AppendBlocks(CacheItem item, std::vector<std::int32_t>& blocks) const;
  // The number of allocations so far. A block keeps its contents, also when it is free, until it is
  // allocated.
  std::uint64_t allocations() const { return allocations_; }
  bool IsAllocatedSince(std::int32_t block, std::uint64_t then) const {
    return blocks_[block].allocation > then;
  }

  // Returns a new item with one user. Calls `on_evict` for each idle item that it frees to make room.
  CacheItem Allocate(int blocks, FunctionRef<void(CacheItem)> on_evict);
  void Keep(CacheItem item) { blocks_[item].is_kept = true; }
  void Ref(CacheItem item);
  // Returns whether the item has been freed. If it becomes idle, `protects` says whether it is protected.
  [[nodiscard]] bool Unref(CacheItem item, bool protects);
  // Makes a protected item the most recently used of the others.
  void Unprotect(CacheItem item);

 private:
  // A block. Apart from `next` and `allocation`, only an item's first has fields that count.
  struct Block {
    std::int32_t next = kNoItem;
    std::uint64_t allocation = 0;
    int length = 0;
    int users = 0;
    bool is_kept = false;
    bool is_protected = false;
    std::list<CacheItem>::iterator idle;
  };

  void Free(CacheItem item) { AppendBlocks(item, free_); }

  int capacity_;
  int used_ = 0;
  std::uint64_t allocations_ = 0;
  std::vector<Block> blocks_;  // Those that have ever been used.
  std::vector<std::int32_t> free_;
  std::list<CacheItem> idle_;
  std::list<CacheItem> protected_;
};

}  // namespace moiety
