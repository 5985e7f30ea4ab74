#include "engine/coordinator/cache_manager.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace moiety {
namespace {

constexpr int kLeastInterval = 4096;  // Between two regular resume points, in positions.
// Prompts part most often near their start, so a window's pages are kept for all of the first positions.
constexpr int kAlwaysResumable = 1024;

}  // namespace

ResumePoints::ResumePoints(int prompt_len, int fork, int end, int interval)
    // A prompt's last position is always computed, since its logits are needed.
    : special_{fork, (prompt_len - 1) / kPageTokens * kPageTokens,
               (prompt_len - kRewrittenTokens) / kPageTokens * kPageTokens},
      end_(end),
      interval_(interval) {}

int ResumePoints::Interval(const CacheLayout& layout) {
  // A full page is one block, and adds nothing here.
  std::int64_t blocks = 0;
  for (const CacheGroup& group : layout.groups)
    blocks += std::int64_t{group.blocks} * (group.is_paged() ? CeilDiv(group.window, kPageTokens) : 1);
  return static_cast<int>(std::clamp<std::int64_t>(2 * blocks * kPageTokens, kLeastInterval, 1 << 30));
}

int ResumePoints::After(int position) const {
  int next = RoundUp(position + 1, interval_);
  for (const int point : special_) next = point > position ? std::min(next, point) : next;
  return next <= end_ ? next : std::numeric_limits<int>::max();
}

int SequenceCache::PendingSnapshot(int end) const {
  int last = 0;
  for (const State& state : states) {
    if (state.position > committed && state.position <= end && resume_points.Has(state.position))
      last = state.position;
  }
  return last;
}

int SequenceCache::LongestDraft(int position) const {
  return states.empty() ? std::numeric_limits<int>::max() : resume_points.After(position) - position;
}

int CacheManager::DeepestResume(int pages, HasItem has) const {
  int deepest = 0;
  std::vector<int> last_missing(layout_.groups.size(), -1);  // By group.
  for (int page = 0; page < pages; ++page) {
    bool can_resume = true;
    for (int g = 0; g < Count(layout_.groups); ++g) {
      const CacheGroup& group = layout_.groups[g];
      if (!has(page, g)) last_missing[g] = page;
      if (last_missing[g] >= 0 && group.kind == CacheKind::kFull) return deepest;
      can_resume &= last_missing[g] < (group.is_paged() ? group.FirstPage((page + 1) * kPageTokens) : page);
    }
    if (can_resume) deepest = page + 1;
  }
  return deepest;
}

CacheManager::Hit CacheManager::Match(std::span<const TokenId> tokens, const CacheScope& scope) const {
  Hit hit{.path = trie_.Find(tokens, scope), .scope = scope};
  const int known = hit.positions();
  const bool forks = !hit.path.empty() && hit.path.back()->children > 0;
  hit.path.resize(DeepestResume(
      Count(hit.path), [&](int page, int group) { return hit.path[page]->items[group] != kNoItem; }));
  if (forks && known > hit.positions()) hit.fork = known;
  return hit;
}

void CacheManager::Extend(Hit& hit, int pages, HasItem is_stored) const {
  const auto has = [&](int page, int group) {
    return page < Count(hit.path) ? hit.path[page]->items[group] != kNoItem : is_stored(page, group);
  };
  hit.stored_pages = DeepestResume(pages, has) - Count(hit.path);
}

bool CacheManager::CanAdmit(const Hit& hit, int length, int chunk_tokens) const {
  // A sequence holds two states from the start, as in every later step, or it would soon be preempted.
  const bool shares_state = state_blocks() > 0 && !hit.path.empty() && hit.stored_pages == 0 &&
                            !pool_.IsIdle(hit.path.back()->items.back());
  std::int64_t blocks = (shares_state ? 1 : 2) * state_blocks();
  for (int g = 0; g < layout_.paged_groups(); ++g) {
    const CacheGroup& group = layout_.groups[g];
    int pages = CeilDiv(length, kPageTokens) - group.FirstPage(hit.positions());
    if (group.kind == CacheKind::kWindow) {
      // A window counts as it is at its widest, or a later chunk would preempt its own sequence.
      pages = std::min(pages, group.WindowPages(chunk_tokens));
    } else {
      for (const PrefixTrie::Node* node : hit.path) pages -= pool_.IsIdle(node->items[g]) ? 0 : 1;
    }
    blocks += std::int64_t{pages} * group.blocks;
  }
  return blocks <= pool_.available();
}

std::vector<CacheManager::Unfilled> CacheManager::Admit(SequenceCache& cache, const Hit& hit, int prompt_len,
                                                        int most_kept) {
  cache = {.pages = std::vector(layout_.paged_groups(), std::vector(hit.pages(), kNoItem)),
           .committed = hit.positions(),
           .resume_points = ResumePoints(prompt_len, hit.fork, most_kept, ResumePoints::Interval(layout_)),
           .shared_pages = Count(hit.path),
           .scope = hit.scope};
  const auto first_page = [&](int group) { return layout_.groups[group].FirstPage(hit.positions()); };
  for (int page = 0; page < Count(hit.path); ++page) {
    cache.node = trie_.Descend(cache.node, hit.path[page]->tokens, cache.scope);
    for (int g = 0; g < layout_.paged_groups(); ++g) {
      if (page >= first_page(g)) pool_.Ref(cache.pages[g][page] = cache.node->items[g]);
    }
  }

  std::vector<Unfilled> unfilled;
  const auto take = [&](int page, int group) {
    const CacheItem item = Allocate(layout_.groups[group].blocks);
    pool_.AppendBlocks(item, unfilled.emplace_back(Unfilled{page, group}).blocks);
    return item;
  };
  for (int g = 0; g < layout_.paged_groups(); ++g) {
    for (int page = std::max(Count(hit.path), first_page(g)); page < hit.pages(); ++page)
      cache.pages[g][page] = take(page, g);
  }
  if (!layout_.has_state()) return unfilled;
  if (hit.stored_pages > 0) {
    cache.states.push_back({hit.positions(), take(hit.pages() - 1, layout_.paged_groups())});
  } else if (cache.node != nullptr) {
    pool_.Ref(
        cache.states.emplace_back(SequenceCache::State{hit.positions(), cache.node->items.back()}).item);
  } else {
    cache.states.push_back({0, Allocate(state_blocks())});
  }
  return unfilled;
}

std::int64_t CacheManager::MissingBlocks(const SequenceCache& cache, int length, int end) const {
  std::int64_t blocks = 0;
  for (int g = 0; g < layout_.paged_groups(); ++g) {
    const CacheGroup& group = layout_.groups[g];
    blocks += std::int64_t{group.blocks} * std::max(0, PagesFor(group, length, end) - Count(cache.pages[g]));
  }
  return blocks;
}

bool CacheManager::CanReserve(const SequenceCache& cache, int length, int end) const {
  return MissingBlocks(cache, length, end) + state_blocks() <= pool_.available();
}

ChunkCache CacheManager::Reserve(SequenceCache& cache, int length, Range positions) {
  ChunkCache chunk;
  for (int g = 0; g < layout_.paged_groups(); ++g)
    chunk.tables.push_back({layout_.groups[g].FirstPage(positions.first)});
  ReservePages(cache, length, positions.end(), chunk.tables);
  if (layout_.has_state() && positions.count > 0) ReserveStates(cache, positions, chunk);
  return chunk;
}

void CacheManager::ReservePages(SequenceCache& cache, int length, int end, std::vector<PageTable>& tables) {
  for (int g = 0; g < layout_.paged_groups(); ++g) {
    const CacheGroup& group = layout_.groups[g];
    std::vector<CacheItem>& pages = cache.pages[g];
    while (Count(pages) < PagesFor(group, length, end)) pages.push_back(Allocate(group.blocks));
    PageTable& table = tables[g];
    for (int page = table.first_page + Count(table.blocks) / group.blocks; page * kPageTokens < end; ++page)
      pool_.AppendBlocks(pages[page], table.blocks);
  }
}

void CacheManager::ReserveState(SequenceCache& cache, int position, std::vector<StateSlot>& slots) {
  cache.states.push_back({position, Allocate(state_blocks())});
  pool_.AppendBlocks(cache.states.back().item, slots.emplace_back(StateSlot{position}).blocks);
}

void CacheManager::ReserveStates(SequenceCache& cache, Range positions, ChunkCache& chunk) {
  const SequenceCache::State source = cache.states.back();
  pool_.AppendBlocks(source.item, chunk.states.emplace_back(StateSlot{source.position}).blocks);
  if (source.position < positions.first) pool_.AppendBlocks(source.draft_inputs, chunk.replayed_inputs);
  // A snapshot is left out if it would take the room of the state that must be written.
  for (int point = cache.resume_points.After(positions.first);
       point < positions.end() && pool_.available() >= 2 * state_blocks();
       point = cache.resume_points.After(point)) {
    ReserveState(cache, point, chunk.states);
  }
  ReserveState(cache, positions.end(), chunk.states);
}

bool CacheManager::ReserveDraft(SequenceCache& cache, int end, int drafts, int lookahead, ChunkCache& chunk) {
  const int furthest = end + drafts + lookahead;
  const int states = (drafts > 0 ? 1 : 0) + (lookahead > 0 ? 1 : 0);
  const int input_blocks = drafts * layout_.draft_blocks;
  if (MissingBlocks(cache, furthest, furthest) + states * state_blocks() + input_blocks > pool_.available())
    return false;
  ReservePages(cache, furthest, furthest, chunk.tables);
  if (!layout_.has_state()) return true;
  if (drafts > 0) {
    pool_.AppendBlocks(cache.states.back().draft_inputs = Allocate(input_blocks), chunk.draft_inputs);
    ReserveState(cache, end + drafts, chunk.states);
  }
  if (lookahead > 0) ReserveState(cache, furthest, chunk.states);
  return true;
}

void CacheManager::FreeBeyond(SequenceCache& cache, int computed) {
  for (; !cache.states.empty() && cache.states.back().position > computed; cache.states.pop_back())
    Unref(cache.states.back());
  for (std::vector<CacheItem>& pages : cache.pages) {
    for (; Count(pages) > CeilDiv(computed, kPageTokens); pages.pop_back()) Unref(pages.back());
  }
}

void CacheManager::Commit(SequenceCache& cache, int computed, std::span<const TokenId> shareable) {
  while (cache.shared_pages < Count(shareable) / kPageTokens) {
    const int page = cache.shared_pages++;
    cache.node =
        trie_.Descend(cache.node, shareable.subspan(page * kPageTokens).first<kPageTokens>(), cache.scope);
    for (int g = 0; g < layout_.paged_groups(); ++g) {
      // A restored window lacks its passed pages.
      if (cache.pages[g][page] != kNoItem) Share(*cache.node, g, cache.pages[g][page]);
    }
    const auto state =
        std::ranges::find(cache.states, (page + 1) * kPageTokens, &SequenceCache::State::position);
    if (state != cache.states.end() && cache.resume_points.Has(state->position))
      Share(*cache.node, layout_.paged_groups(), state->item);
  }

  for (; cache.states.size() > 1 && cache.states[1].position <= computed; cache.states.pop_front())
    Unref(cache.states.front(), cache.resume_points.Has(cache.states.front().position));
  for (int g = 0; g < layout_.paged_groups(); ++g) ReleasePassedPages(cache, g, computed);
  cache.committed = computed;
}

void CacheManager::ReleasePassedPages(SequenceCache& cache, int group, int computed) {
  const auto first_page = [&](int position) { return layout_.groups[group].FirstPage(position); };
  for (int page = first_page(cache.committed); page < first_page(computed); ++page) {
    const CacheItem item = std::exchange(cache.pages[group][page], kNoItem);
    const bool serves_a_point =
        first_page(std::min(cache.resume_points.After(page * kPageTokens), computed)) <= page;
    if (page < cache.shared_pages && (serves_a_point || page * kPageTokens < kAlwaysResumable))
      pool_.Keep(item);
    Unref(item, serves_a_point);
  }
}

void CacheManager::Share(PrefixTrie::Node& node, int group, CacheItem& item) {
  if (node.items[group] == kNoItem) {
    if (layout_.groups[group].kind != CacheKind::kWindow) pool_.Keep(item);
    return trie_.Hold(node, group, item);
  }
  // A step in flight may still read the copy that is freed, but ranks run their steps in order, so that read
  // comes before any later step's write.
  pool_.Ref(node.items[group]);
  Unref(std::exchange(item, node.items[group]));
}

void CacheManager::Abort(SequenceCache& cache) {
  for (; cache.states.size() > 1; cache.states.pop_back()) Unref(cache.states.back());
}

// Pages go from the end, so that the cache keeps a prefix longer than what follows it.
void CacheManager::Release(SequenceCache& cache) {
  for (const SequenceCache::State& state : cache.states) Unref(state);
  for (const PrefixTrie::Node* node = cache.node; node != nullptr; node = node->parent) {
    for (const CacheItem item : node->items) {
      if (item != kNoItem) pool_.Unprotect(item);
    }
  }
  for (; !cache.pages.empty(); cache.pages.pop_back()) {
    std::vector<CacheItem>& pages = cache.pages.back();
    for (; !pages.empty() && pages.back() != kNoItem; pages.pop_back()) {
      if (Count(pages) <= cache.shared_pages) pool_.Keep(pages.back());
      Unref(pages.back());
    }
  }
  trie_.Unpin(cache.node);
  cache = {};
}

std::vector<std::int32_t> CacheManager::BlocksToSave(const SequenceCache& cache, int prompt_len, int page,
                                                     int group) const {
  const CacheGroup& kind = layout_.groups[group];
  const int start = page * kPageTokens;
  const int end = start + kPageTokens;
  CacheItem item = kNoItem;
  if (kind.is_paged()) {
    // A window's generated pages are few, and with all of them a replay can resume at any.
    const bool is_useful = kind.kind == CacheKind::kFull || start < kAlwaysResumable || end >= prompt_len ||
                           kind.FirstPage(std::min(cache.resume_points.After(start), prompt_len)) <= page;
    if (is_useful) item = cache.pages[group][page];
  } else if (cache.resume_points.Has(end)) {
    const auto state = std::ranges::find(cache.states, end, &SequenceCache::State::position);
    if (state != cache.states.end()) item = state->item;
  }
  std::vector<std::int32_t> blocks;
  if (item != kNoItem) pool_.AppendBlocks(item, blocks);
  return blocks;
}

void CacheManager::Unref(CacheItem item, bool protects) {
  if (pool_.Unref(item, protects)) trie_.Drop(item);
}

void CacheManager::Unref(const SequenceCache::State& state, bool protects) {
  Unref(state.item, protects);
  if (state.draft_inputs != kNoItem) Unref(state.draft_inputs);
}

CacheItem CacheManager::Allocate(int blocks) {
  return pool_.Allocate(blocks, [&](CacheItem evicted) { trie_.Drop(evicted); });
}

}  // namespace moiety
