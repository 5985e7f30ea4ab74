#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "moiety/request.h"
#include "ops/attention.h"

namespace moiety {

// A sequence's pages, in order of position.
struct PageTable {
  std::vector<std::int32_t> pages;
  int shared = 0;  // The number of leading pages that are full and in the prefix cache.
};

// The KV pages of one replica, and its prefix cache.
//
// A shared page is keyed by its tokens and by the page before it, so a match is exact and needs no hash. A
// shared page without users stays cached until its room is needed, and the least recently used goes first. A
// table is released from its end, so a page always outlives the pages whose keys name it.
class PagePool {
 public:
  explicit PagePool(int capacity) : capacity_(capacity) {}

  // Returns the cached pages that hold the longest prefix of `tokens`.
  std::vector<std::int32_t> Find(std::span<const TokenId> tokens) const;
  // Returns whether a table that begins with these pages, its own or from Find, can grow to hold `tokens`.
  bool CanCover(std::span<const std::int32_t> first_pages, int tokens) const;

  // Starts an empty table with the pages that Find has just returned.
  void Adopt(PageTable& table, std::vector<std::int32_t> found);
  // Grows a table to hold `tokens`, which CanCover must allow.
  void Cover(PageTable& table, int tokens);
  // Enters the full pages of `tokens` into the prefix cache. Their keys and values must be committed.
  void Share(PageTable& table, std::span<const TokenId> tokens);
  void Release(PageTable& table);

  int used() const { return used_; }

 private:
  struct Key {
    std::int32_t previous_page;
    std::array<TokenId, kPageTokens> tokens;

    auto operator<=>(const Key&) const = default;  // NOLINT: clang-tidy 14 misreads it
  };
  using Index = std::map<Key, std::int32_t>;

  // A page's reference count, and its places in the prefix index and the idle list.
  struct Page {
    int users = 0;
    std::optional<Index::iterator> entry;
    std::optional<std::list<std::int32_t>::iterator> idle;
  };

  static Key KeyAfter(std::span<const std::int32_t> earlier_pages, std::span<const TokenId> tokens);
  std::int32_t Allocate();
  void Ref(std::int32_t page);
  void Unref(std::int32_t page);

  int capacity_;
  int used_ = 0;
  std::vector<Page> pages_;  // The pages that have ever been used.
  std::vector<std::int32_t> free_;
  std::list<std::int32_t> idle_;  // Cached pages without users, least recently used first.
  Index index_;
};

}  // namespace moiety
