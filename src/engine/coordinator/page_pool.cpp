#include "engine/coordinator/page_pool.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"

namespace moiety {

PagePool::Key PagePool::KeyAfter(std::span<const std::int32_t> earlier_pages,
                                 std::span<const TokenId> tokens) {
  Key key{earlier_pages.empty() ? -1 : earlier_pages.back(), {}};
  std::ranges::copy(tokens.subspan(earlier_pages.size() * kPageTokens, kPageTokens), key.tokens.begin());
  return key;
}

std::vector<std::int32_t> PagePool::Find(std::span<const TokenId> tokens) const {
  std::vector<std::int32_t> found;
  while (Count(found) < Count(tokens) / kPageTokens) {
    const auto entry = index_.find(KeyAfter(found, tokens));
    if (entry == index_.end()) break;
    found.push_back(entry->second);
  }
  return found;
}

bool PagePool::CanCover(std::span<const std::int32_t> first_pages, int tokens) const {
  // A sequence that uses a page also uses those before it, so a prefix's idle pages come last.
  const auto first_idle = std::partition_point(first_pages.begin(), first_pages.end(),
                                               [&](std::int32_t page) { return pages_[page].users > 0; });
  return CeilDiv(tokens, kPageTokens) - (first_idle - first_pages.begin()) <= capacity_ - used_;
}

void PagePool::Adopt(PageTable& table, std::vector<std::int32_t> found) {
  for (const std::int32_t page : found) Ref(page);
  table.shared = Count(found);
  table.pages = std::move(found);
}

void PagePool::Cover(PageTable& table, int tokens) {
  while (Count(table.pages) * kPageTokens < tokens) Ref(table.pages.emplace_back(Allocate()));
}

void PagePool::Share(PageTable& table, std::span<const TokenId> tokens) {
  for (; table.shared < Count(tokens) / kPageTokens; ++table.shared) {
    std::int32_t& page = table.pages[table.shared];
    const auto [entry, is_new] =
        index_.emplace(KeyAfter(std::span(table.pages).first(table.shared), tokens), page);
    if (is_new) {
      pages_[page].entry = entry;
    } else {
      // Another sequence has cached the same bits, so this copy is freed. A step in flight may still read it,
      // but ranks run their steps in order, so that read comes before any later step's write.
      Unref(std::exchange(page, entry->second));
      Ref(page);
    }
  }
}

void PagePool::Release(PageTable& table) {
  for (; !table.pages.empty(); table.pages.pop_back()) Unref(table.pages.back());
  table = {};
}

// Freed pages come before fresh ones, so a rank touches no more memory than its load and its cache need.
std::int32_t PagePool::Allocate() {
  if (!free_.empty()) {
    const std::int32_t page = free_.back();
    free_.pop_back();
    return page;
  }
  if (Count(pages_) < capacity_) {
    pages_.emplace_back();
    return Count(pages_) - 1;
  }
  const std::int32_t page = idle_.front();
  if (const auto entry = std::exchange(pages_[page].entry, std::nullopt)) index_.erase(*entry);
  return page;
}

void PagePool::Ref(std::int32_t page) {
  if (pages_[page].users++ == 0) ++used_;
  if (const auto place = std::exchange(pages_[page].idle, std::nullopt)) idle_.erase(*place);
}

void PagePool::Unref(std::int32_t page) {
  if (--pages_[page].users > 0) return;
  --used_;
  if (pages_[page].entry) {
    pages_[page].idle = idle_.insert(idle_.end(), page);
  } else {
    free_.push_back(page);
  }
}

}  // namespace moiety
