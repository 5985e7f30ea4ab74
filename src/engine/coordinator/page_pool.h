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
  int shared = 0;  // The first ones, which are full, and which other sequences can find.
};

// The KV pages of one replica, and its prefix cache.
//
// A shared page is known by its tokens and by the page before it, so a match is exact and needs no hash. When
// its last user has gone it stays idle until the room is needed, the longest idle first. A table is released
// from its end, so a page always outlives those that name it.
class PagePool {
 public:
  explicit PagePool(int capacity) : capacity_(capacity) {}

  // The shared pages that hold the start of `tokens`.
  std::vector<std::int32_t> Find(std::span<const TokenId> tokens) const;
  // Whether a table that begins with these pages, its own or found ones, can grow to hold `tokens`.
  bool CanCover(std::span<const std::int32_t> first_pages, int tokens) const;

  // Starts an empty table with pages that were just found.
  void Adopt(PageTable& table, std::vector<std::int32_t> found);
  // Grows a table to hold `tokens`, which CanCover must allow.
  void Cover(PageTable& table, int tokens);
  // Shares the full pages of these tokens, whose keys and values are committed.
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

  struct Page {
    int users = 0;
    std::optional<Index::iterator> entry;
    std::optional<std::list<std::int32_t>::iterator> idle;
  };

  static Key KeyAfter(std::span<const std::int32_t> earlier_pages, std::span<const TokenId> tokens);
  std::int32_t Vacant();
  void Use(std::int32_t page);
  void Leave(std::int32_t page);

  int capacity_;
  int used_ = 0;
  std::vector<Page> pages_;  // Those that have ever been used.
  std::vector<std::int32_t> free_;
  std::list<std::int32_t> idle_;
  Index index_;
};

}  // namespace moiety
