#pragma once

#include <array>
#include <deque>
#include <span>
#include <vector>

#include "base/function_ref.h"
#include "base/split.h"
#include "engine/coordinator/prefix_trie.h"
#include "model/cache_layout.h"

namespace moiety {

// The positions at which a sequence leaves what a later one needs to resume there: a snapshot of the state,
// and the pages of each window. All are page boundaries.
class ResumePoints {
 public:
  // How far before its end a prompt's last but one point lies. A chat's next turn parts from the prompt there
  // if the template rewrites the start of the reply, as it does to drop reasoning.
  static constexpr int kRewrittenTokens = 32;
  // The most points that are not regular ones.
  static constexpr int kMostSpecial = 3;

  ResumePoints() = default;
  // `fork` is where the prompt parts from an earlier one, or 0. No point lies beyond `end`.
  ResumePoints(int prompt_len, int fork, int end, int interval);

  // Returns the positions between two regular points: so many that the points take at most half as much room
  // as the full pages between them.
  static int Interval(const CacheLayout& layout);

  // Returns the first point after `position`, or the largest int if there is none.
  int After(int position) const;
  bool Has(int position) const { return position > 0 && After(position - 1) == position; }

 private:
  std::array<int, kMostSpecial> special_{};
  int end_ = 0;
  int interval_ = kPageTokens;
};

// What a running sequence holds in its replica's cache.
struct SequenceCache {
  // A sequence's state before a position.
  struct State {
    int position;
    CacheItem item;
    CacheItem draft_inputs = kNoItem;  // The kDraftInputs of a draft that begins at `position`.
  };

  // Returns the position of the last snapshot that is in flight and lies within `end`, or 0.
  int PendingSnapshot(int end) const;
  // Returns the accepted positions of a draft that a chunk at `position` must first advance the state by.
  int Replayed(int position) const { return states.empty() ? 0 : position - states.back().position; }
  // Returns the longest draft at `position`. It passes no snapshot, which its rejection would make wrong.
  int LongestDraft(int position) const;

  // By paged group, then by page. kNoItem once a window has passed the page.
  std::vector<std::vector<CacheItem>> pages;
  std::deque<State> states;  // The committed one, then those that steps in flight write.
  int committed = 0;
  ResumePoints resume_points;
  // How many leading pages have been entered into the prefix cache, and the node of the last.
  int shared_pages = 0;
  PrefixTrie::Node* node = nullptr;
  CacheScope scope;
  int saved_pages = 0;  // How many leading pages have been offered to the KvStore.
};

// The cache of one replica: the pages and states of its sequences, and its prefix cache, in one pool of
// blocks.
//
// Nothing that is committed is ever written again. A chunk appends to its pages, and writes its state to a
// new slot, so a step can be abandoned at no loss, and a snapshot is only a slot that is not freed.
//
// What has been entered into the trie outlives its sequence, except a window's passed pages, of which only
// those near the start or before a resume point do. What a sequence leaves at its resume points is the last
// to be evicted while it runs, or its pages would be of no use to its next turn.
class CacheManager {
 public:
  // A prefix from which every group can resume.
  struct Hit {
    std::vector<const PrefixTrie::Node*> path;
    int fork = 0;  // Where the tokens part from those of an earlier sequence, if that is beyond the hit.
    int stored_pages = 0;  // The pages after the path that a KvStore has.
    CacheScope scope;

    int pages() const { return Count(path) + stored_pages; }
    int positions() const { return pages() * kPageTokens; }
  };

  // An item that has been taken for the KvStore's part of a hit: a page, or the state after it.
  struct Unfilled {
    int page = 0;
    int group = 0;
    std::vector<std::int32_t> blocks;
  };
  using HasItem = FunctionRef<bool(int page, int group)>;

  explicit CacheManager(const CacheLayout& layout)
      : layout_(layout), pool_(layout.blocks), trie_(Count(layout.groups)) {}

  // Returns the longest hit among the prefixes of `tokens`. It is valid until the cache changes.
  Hit Match(std::span<const TokenId> tokens, const CacheScope& scope = {}) const;
  // Lengthens a hit with what a KvStore has, up to `pages` in all.
  void Extend(Hit& hit, int pages, HasItem is_stored) const;
  // Returns whether a sequence that starts from the hit can compute its `length` tokens, in chunks of up to
  // `chunk_tokens`.
  bool CanAdmit(const Hit& hit, int length, int chunk_tokens) const;
  // Starts a sequence from the hit. A cache may take its first `most_kept` positions. Returns the items that
  // must be filled before the sequence runs or commits: the pages in order of group, and then any state.
  std::vector<Unfilled> Admit(SequenceCache& cache, const Hit& hit, int prompt_len, int most_kept);

  // Returns whether a running sequence of `length` tokens can go on up to `end`.
  bool CanReserve(const SequenceCache& cache, int length, int end) const;
  // Takes the room to compute `positions`, and returns where that room is. A sequence takes the full pages of
  // its whole `length` at once, since it could not finish without them. `positions` may be empty.
  ChunkCache Reserve(SequenceCache& cache, int length, Range positions);
  // Adds to the room of a chunk that has just been reserved up to `end`: for a draft of `drafts` tokens, and
  // for `lookahead` positions after it that only an MTP head computes. Returns false, and takes nothing, if
  // that does not fit.
  bool ReserveDraft(SequenceCache& cache, int end, int drafts, int lookahead, ChunkCache& chunk);
  // Frees a sequence's room for the positions from `computed` on. After ReserveDraft, call it before Commit.
  void FreeBeyond(SequenceCache& cache, int computed);
  // Commits the positions before `computed`, frees what only they needed, and enters `shareable`, which are
  // the first of them, into the prefix cache.
  void Commit(SequenceCache& cache, int computed, std::span<const TokenId> shareable);
  // Frees the states that steps in flight were to write.
  void Abort(SequenceCache& cache);
  void Release(SequenceCache& cache);

  // Returns the blocks of a complete page, or of the state after it, if the sequence has them and a later one
  // could resume from them.
  std::vector<std::int32_t> BlocksToSave(const SequenceCache& cache, int prompt_len, int page,
                                         int group) const;

  const BlockPool& pool() const { return pool_; }
  int used_blocks() const { return pool_.used(); }

 private:
  // Returns the pages of a group that a sequence needs, counted from its start.
  static int PagesFor(const CacheGroup& group, int length, int end) {
    return CeilDiv(group.kind == CacheKind::kFull ? length : end, kPageTokens);
  }
  int state_blocks() const { return layout_.has_state() ? layout_.groups.back().blocks : 0; }

  // Returns the most pages, up to `pages`, after which every group can resume.
  int DeepestResume(int pages, HasItem has) const;
  // Returns the blocks of the pages that a sequence lacks.
  std::int64_t MissingBlocks(const SequenceCache& cache, int length, int end) const;

  CacheItem Allocate(int blocks);
  void Unref(CacheItem item, bool protects = false);
  void Unref(const SequenceCache::State& state, bool protects = false);
  // Takes the pages that a sequence lacks, and extends a chunk's tables up to `end`.
  void ReservePages(SequenceCache& cache, int length, int end, std::vector<PageTable>& tables);
  void ReserveState(SequenceCache& cache, int position, std::vector<StateSlot>& slots);
  void ReleasePassedPages(SequenceCache& cache, int group, int computed);
  void ReserveStates(SequenceCache& cache, Range positions, ChunkCache& chunk);
  // Enters an item at a node. If another sequence has cached the same bits there, takes those in its place.
  void Share(PrefixTrie::Node& node, int group, CacheItem& item);

  CacheLayout layout_;
  BlockPool pool_;
  PrefixTrie trie_;
};

}  // namespace moiety
