#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "ops/attention.h"

// The layout of a replica's cache, on which the coordinator and the workers agree.
//
// The cache is one pool of equal blocks, so that one byte budget serves every kind of layer. Layers that keep
// the same positions form a group, and a page or a state of a group takes a fixed number of blocks.

namespace moiety {

enum class CacheKind {
  kFull,    // A page for every kPageTokens positions. Compressed entries lie in these pages too.
  kWindow,  // The pages of the latest positions.
  kState,   // One state for the whole sequence.
  // The inputs of the recurrences at the positions of a draft. A page is one position.
  kDraftInputs,
};

// A cache group.
struct CacheGroup {
  CacheKind kind = CacheKind::kFull;
  int window = 0;  // For kWindow: the positions that a query sees, its own included.
  int blocks = 1;  // The blocks of one page, or of one state.

  bool is_paged() const { return kind != CacheKind::kState; }
  // Returns the first page that the query at `position`, or any later one, reads.
  int FirstPage(int position) const {
    return kind == CacheKind::kWindow ? std::max(0, position + 1 - window) / kPageTokens : 0;
  }
  // Returns the most pages of a kWindow group that a chunk of `tokens` reads, wherever it begins in a page.
  int WindowPages(int tokens) const {
    return CeilDiv(window, kPageTokens) + 1 + CeilDiv(tokens, kPageTokens);
  }
};

// The groups and the size of a replica's cache.
struct CacheLayout {
  std::vector<CacheGroup> groups = {{}};  // In order of kind, with at most one kFull and one kState.
  int blocks = 0;
  // The blocks of a page of kDraftInputs. It is not among `groups`, since no prefix holds any.
  int draft_blocks = 0;

  bool has_state() const { return !groups.back().is_paged(); }
  int paged_groups() const { return Count(groups) - (has_state() ? 1 : 0); }
};

// The part of a sequence's page table, in one group, that a chunk reads and writes.
struct PageTable {
  int first_page = 0;
  std::vector<std::int32_t> blocks;  // Page by page.
};

// The place of a sequence's state as it is before `position`.
struct StateSlot {
  int position = 0;
  std::vector<std::int32_t> blocks;
};

// The parts of the cache that a chunk reads and writes.
struct ChunkCache {
  std::vector<PageTable> tables;  // By paged group.
  // Empty without a kState group. The first is only read. The others are written, in order of position: any
  // snapshots, the state before the draft if there is one, and that at the chunk's end. One beyond the end is
  // for an MTP head to draft in.
  std::vector<StateSlot> states;
  // Pages of kDraftInputs. If the last draft was accepted in part, the first state lies before the chunk, and
  // `replayed_inputs` has the positions between the two.
  std::vector<std::int32_t> replayed_inputs;
  std::vector<std::int32_t> draft_inputs;
};

}  // namespace moiety
