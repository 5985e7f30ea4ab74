#pragma once

#include "ops/cuda/kernels/attention.h"
#include "ops/cuda/kernels/fragments.cuh"

// The code that attention and index scoring share: locating a span of keys, and scoring it against a tile of
// queries.

namespace moiety::cuda {

inline constexpr int kTileFragments = kTileQueries / kFragmentRows;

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
  if (keys.pages == nullptr) return keys.rows.At(entry - keys.first_position, head);
  const int last = (entry + 1) * keys.ratio - 1;
  const std::int64_t page = keys.pages[segment.first_page + last / kPageTokens];
  return keys.rows.At(RowInPage(last % kPageTokens / keys.ratio, head)) + page * keys.page_bytes;
}

// The shared memory for one span of keys and one tile of queries. A null query or key counts as zeros.
struct SpanMemory {
  const std::byte* queries[kTileQueries];
  const std::byte* keys[kSpanKeys];
  float scores[kTileQueries][kSpanKeys + 1];  // The padding spreads the queries over the banks.
};

// Loads columns [first, first + kCount) of a row that has `cols` columns, with zeros beyond its end.
template <int kCount>
MOIETY_DEVICE void LoadRun(const std::byte* row, DType dtype, int first, int cols, float (&values)[kCount]) {
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(row) + first * SizeOf(dtype);
  const bool is_whole = row != nullptr && first + kCount <= cols;
  if (is_whole && dtype == DType::kBF16 && start % 8 == 0) {
    MOIETY_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      const auto pairs = LoadConstant<uint2>(row + 2 * (first + i));
      values[i] = LowOf(pairs.x), values[i + 1] = HighOf(pairs.x);
      values[i + 2] = LowOf(pairs.y), values[i + 3] = HighOf(pairs.y);
    }
  } else if (is_whole && dtype == DType::kF32 && start % 16 == 0) {
    MOIETY_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      const auto words = LoadConstant<uint4>(row + 4 * (first + i));
      values[i] = __uint_as_float(words.x), values[i + 1] = __uint_as_float(words.y);
      values[i + 2] = __uint_as_float(words.z), values[i + 3] = __uint_as_float(words.w);
    }
  } else {
    MOIETY_UNROLL
    for (int i = 0; i < kCount; ++i)
      values[i] = row != nullptr && first + i < cols ? Load(row, dtype, first + i) : 0.0F;
  }
}

// Accumulates one step of the product of keys of any type with fp32 queries. The queries are split into
// `planes` planes, as are fp32 keys. Products too small for that precision are left out.
MOIETY_DEVICE void MultiplyAddWide(Eight (&of_keys)[kLaneOutputs], DType key_type,
                                   const Eight (&of_queries)[kTileFragments], int planes,
                                   Sums (&sums)[kTileFragments]) {
  MOIETY_NO_UNROLL
  for (int key_plane = 0; key_plane < (key_type == DType::kF32 ? planes : 1); ++key_plane) {
    uint4 outputs[kLaneOutputs];
    MOIETY_UNROLL
    for (int o = 0; o < kLaneOutputs; ++o) outputs[o] = of_keys[o].TakePlane();
    MOIETY_UNROLL
    for (int f = 0; f < kTileFragments; ++f) {
      Eight rest = of_queries[f];
      MOIETY_NO_UNROLL
      for (int plane = key_plane; plane < planes; ++plane) MultiplyAdd(outputs, rest.TakePlane(), sums[f]);
    }
  }
}

// Fills `span.scores` with the dot products of all queries and the first `count` keys, rounded up to a
// multiple of kWarpOutputs.
MOIETY_DEVICE void ScoreSpan(SpanMemory& span, int count, DType key_type, int cols, int planes) {
  for (int start = Warp() * kWarpOutputs; start < count; start += Warps() * kWarpOutputs) {
    const int own_key = start + kLaneOutputs * LaneGroup();
    Sums sums[kTileFragments];
    for (int step = 0; step < cols; step += kStepCols) {
      const int col = step + 8 * LaneQuarter();
      Eight keys[kLaneOutputs];
      Eight queries[kTileFragments];
      MOIETY_UNROLL
      for (int o = 0; o < kLaneOutputs; ++o) LoadRun(span.keys[own_key + o], key_type, col, cols, keys[o].of);
      MOIETY_UNROLL
      for (int f = 0; f < kTileFragments; ++f)
        LoadRun(span.queries[f * kFragmentRows + LaneGroup()], DType::kF32, col, cols, queries[f].of);
      MultiplyAddWide(keys, key_type, queries, planes, sums);
    }
    ForEachSum(sums, [&](int query, int key, float sum) { span.scores[query][start + key] = sum; });
  }
}

}  // namespace moiety::cuda
