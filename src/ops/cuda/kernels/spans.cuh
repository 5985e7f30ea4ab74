#pragma once

#include "ops/cuda/kernels/attention.h"
#include "ops/cuda/kernels/values.cuh"

// Where a sequence's keys are, and the order in which a block takes them.

namespace moiety::cuda {

// Returns the segment that contains batch row `row`, or null if none does.
MOIETY_DEVICE const AttentionSegment* SegmentOf(const KeySource& keys, int row) {
  const AttentionSegment& segment =
      keys.segments[LastWhere(keys.segment_count, [&](int i) { return keys.segments[i].first_row <= row; })];
  return row >= segment.first_row && row < segment.first_row + segment.rows ? &segment : nullptr;
}

// Returns how many of the cache's entries are complete at a batch row's position.
MOIETY_DEVICE int EntriesAt(const KeySource& keys, const AttentionSegment& segment, int row) {
  return (segment.first_position + row - segment.first_row + 1) / keys.ratio;
}

MOIETY_DEVICE const std::byte* KeyRow(const KeySource& keys, const AttentionSegment& segment, int head,
                                      int entry) {
  if (keys.pages == nullptr) return keys.rows.At(entry, head);
  const int last = (entry + 1) * keys.ratio - 1;
  const std::int64_t page = keys.pages[segment.first_page + last / kPageTokens];
  const int token = keys.ratio == 1 ? last % kPageTokens : last % kPageTokens / keys.ratio;
  return keys.rows.At(RowInPage(token, head)) + page * keys.page_bytes;
}

inline constexpr int kNoTile = -1;

// The tiles of kKeys that hold some keys: those of `own_ways`, way by way. A tile is named by its first key,
// a multiple of kKeys.
template <int kKeys>
struct TileOrder {
  MOIETY_DEVICE int First() const { return keys.count > 0 ? FirstFrom(own_ways.first) : kNoTile; }

  MOIETY_DEVICE int After(int tile) const {
    const int next = tile + kKeys + ((tile + kKeys) % kSpanKeys == 0 ? (ways - 1) * kSpanKeys : 0);
    return next < keys.end() ? next : FirstFrom(WayOf(tile) + 1);
  }

  MOIETY_DEVICE int WayOf(int tile) const { return tile / kSpanKeys & (ways - 1); }

  MOIETY_DEVICE int FirstFrom(int way) const {
    const int first_span = keys.first / kSpanKeys;
    MOIETY_NO_UNROLL
    for (; way < own_ways.end(); ++way) {
      const int span = first_span + ((way - first_span) & (ways - 1));
      if (span * kSpanKeys < keys.end()) return max(span * kSpanKeys, keys.first / kKeys * kKeys);
    }
    return kNoTile;
  }

  Range keys;
  int ways;  // A power of two.
  Range own_ways;
};

}  // namespace moiety::cuda
