#pragma once

#include "base/split.h"
#include "ops/cuda/kernels/rows.h"

// The attention kernels, after FlashAttention-2 with split-KV decoding.
//
// The keys form spans that start at fixed positions, and span s belongs to way s % ways. Each way has an
// online softmax of its own, which takes the way's keys a tile at a time, and the ways are merged in order.
// For a short segment each way has a block, so that one long context fills the GPU. For a long segment one
// block takes the ways in turn and merges them as it goes. The arithmetic is the same, so the bits do not
// depend on the batch, and no grid depends on a context's length.
//
// Operands are BF16. A wider value is a sum of several BF16 terms, its planes: two hold 16 bits of precision,
// and three hold all of fp32's. Scaled scores are logarithms to base 2.

namespace moiety::cuda {

inline constexpr float kLog2OfE = 1.44269504F;
inline constexpr int kSpanKeys = 256;
// A team of warps shares this many queries. It is one warp, unless a head is too wide for a warp's registers:
// then each warp takes a slice of the keys' columns, and one of the values'.
inline constexpr int kTeamQueries = 16;
// A warp goes through its columns in steps of these widths.
inline constexpr int kKeyStepCols = 16;
inline constexpr int kValueStepCols = 32;
inline constexpr int kValueSteps = 4;

// The shape of a kernel's tiles. This one is for heads of up to 128 columns, and the others derive from it.
struct NarrowTiles {
  static constexpr int kWarps = 4;
  static constexpr int kKeys = 32;
  static constexpr int kCols = 256;    // Of a row in shared memory.
  static constexpr int kKeySteps = 8;  // The most that one warp takes.
  static constexpr bool kIsSliced = false;
  static constexpr int kPlanes = 2;     // Of the queries and the softmax weights.
  static constexpr int kKeyPlanes = 1;  // Of the keys and values. Only kernels with several can read fp32.
  // With 8 KV heads, one sequence has two blocks for nearly every SM.
  static constexpr int kWays = 32;
};

// The same arithmetic as NarrowTiles, where a KV head has too few queries for several warps.
struct OneWarpTiles : NarrowTiles {
  static constexpr int kWarps = 1;
};

// For heads of up to MLA's 576 columns.
struct WideTiles : NarrowTiles {
  static constexpr int kWarps = 8;
  static constexpr int kCols = 576;
  static constexpr int kKeySteps = 9;
  static constexpr bool kIsSliced = true;
};

// For MLA's expanded keys and values, which are fp32, and most often have 192 and 128 columns.
struct ExpandedTiles : WideTiles {
  static constexpr int kCols = 320;
  static constexpr int kKeySteps = 12;
  static constexpr int kKeyPlanes = 2;
};

// For any cache, with nothing rounded below fp32.
struct ExactTiles : WideTiles {
  static constexpr int kKeys = 16;
  static constexpr int kKeySteps = 5;
  static constexpr int kPlanes = 3;
  static constexpr int kKeyPlanes = 3;
  static constexpr int kWays = 8;
};

// For index scores. They keep all of fp32's precision, since their last bits can decide what is selected.
struct IndexTiles : NarrowTiles {
  static constexpr int kCols = 128;
  static constexpr int kPlanes = 3;
  static constexpr int kKeyPlanes = 3;
};

// A block's shared memory.
template <class Shape>
struct TileMemory {
  // The padding puts the eight rows of an ldmatrix into different banks.
  static constexpr int kRowBytes = 2 * Shape::kCols + 16;
  static constexpr int kPlaneBytes = Shape::kKeys * kRowBytes;
  static constexpr int kSecondTile = Shape::kKeyPlanes * kPlaneBytes;
  static constexpr int kCachedRowBytes = Shape::kKeyPlanes > 1 ? 4 * Shape::kCols : kRowBytes;

  // Two tiles. BF16 rows arrive in each in turn. Other types arrive in the second, and are converted to BF16
  // planes in the first.
  alignas(16) std::byte tiles[kSecondTile + Shape::kKeys * kCachedRowBytes];
  // The addresses of two tiles' rows in global memory.
  const std::byte* rows[2][Shape::kKeys];
  // Each warp's share of its team's scores.
  alignas(16) std::byte scores[Shape::kIsSliced ? Shape::kWarps * kTeamQueries * Shape::kKeys * 4 : 16];
};

// The location of the sequences' keys and values: the paged KV cache, or a contiguous buffer.
struct KeySource {
  const AttentionSegment* segments;
  int segment_count;
  const std::int32_t* pages;  // Without pages, key k is row k of `rows`, which has heads.
  View rows;
  int heads;
  std::int64_t page_bytes = 0;
  int ratio = 1;  // As in KvCache.
};

// The columns of a cached row that go into a tile. If keys and values fit in one, there is no second part.
struct RowParts {
  Range first;
  Range second;
  bool is_aligned = false;  // Whether each part is whole steps of columns, at a multiple of 16 bytes.
};

// The softmax state of a launch's queries, by place, head and way. Each has the weighted sum of the values,
// and after it the largest score and the sum of the weights relative to that.
//
// A launch takes either the short segments, each of which has `segment_places` places, or the long ones, with
// a place for each of `rows`. The long ones' ways are stored merged, as one.
struct AttentionState {
  constexpr int sums_cols() const { return RoundUp(value_cols, kValueStepCols); }
  // Returns the floats of one way. The padding keeps the sums at the start of a memory sector.
  constexpr int way_floats() const { return sums_cols() + 8; }
  constexpr std::int64_t place_floats() const { return std::int64_t{heads} * ways * way_floats(); }
  // Returns where a way starts in `data`. Scratch memory is small enough for an int, which saves registers.
  constexpr int OffsetOf(int place, int head, int way) const {
    return ((place * heads + head) * ways + way) * way_floats();
  }

  float* data = nullptr;
  int heads;
  int value_cols;
  int ways = 1;
  int segment_places = 0;
  Range rows;
  int short_rows = 0;  // The most rows of a segment that a launch for the long ones leaves out.
};

// The arguments of the kernels that fold keys and values into `state`. The grid is (tiles of queries, KV
// heads, the state's ways).
struct AttendArgs {
  View queries;
  KeySource keys;
  RowParts parts;
  int value_offset;  // In the part that has the values.
  float score_scale;
  int window;
  const std::int32_t* selected;
  int most_selected;
  int selected_group;
  int slices;  // The warps of a team.
  // From a row's queries of one KV head to the next row's. With a selection, that is whole tiles.
  int row_queries;
  // A launch may cover only these positions, and then numbers its keys from the first. If that is not 0, it
  // must start a span, and the launch goes on from the state.
  Range positions;
  AttentionState state;
};

template <class Shape>
constexpr Kernel TileKernel(const char* name) {
  static_assert(sizeof(TileMemory<Shape>) <= 99 << 10);
  return {name, Shape::kWarps * kWarp, 1, sizeof(TileMemory<Shape>)};
}

struct AttendNarrowArgs : AttendArgs {
  using Shape = NarrowTiles;
  static constexpr Kernel kKernel = TileKernel<Shape>("AttendNarrow");
};
struct AttendInOneWarpArgs : AttendArgs {
  using Shape = OneWarpTiles;
  static constexpr Kernel kKernel = TileKernel<Shape>("AttendInOneWarp");
};
struct AttendWideArgs : AttendArgs {
  using Shape = WideTiles;
  static constexpr Kernel kKernel = TileKernel<Shape>("AttendWide");
};
struct AttendExpandedArgs : AttendArgs {
  using Shape = ExpandedTiles;
  static constexpr Kernel kKernel = TileKernel<Shape>("AttendExpanded");
};
struct AttendExactlyArgs : AttendArgs {
  using Shape = ExactTiles;
  static constexpr Kernel kKernel = TileKernel<Shape>("AttendExactly");
};

// A kernel that merges the ways' states, and writes the normalised output.
struct MergeWaysArgs {
  static constexpr Kernel kKernel{"MergeWays", kRowThreads};
  KeySource keys;
  AttentionState state;
  int places;
  float value_scale;
  View out;
  // By row and head, one more logit: an attention sink, which has no value, or if the call resumes, the
  // log-sum of the result in `out`. It may have no data, as may `log_sums`.
  View other_logits;
  bool resumes = false;
  View log_sums;
};

// A kernel that widens the first segment's KV cache rows to fp32, from `first_position` on.
struct ReadCacheArgs {
  static constexpr Kernel kKernel{"ReadCache", kRowThreads};
  KeySource keys;
  int first_position;
  float scale;
  View out;
};

// A kernel that computes the index scores of sparse attention. The grid is (score rows, ways: a power of
// two).
struct ScoreIndexArgs {
  static constexpr Kernel kKernel = TileKernel<IndexTiles>("ScoreIndex");
  View queries;
  View weights;  // Has no data if every weight is 1.
  KeySource keys;
  RowParts parts;
  int most;
  int first_row;
  View scores;
};

// A kernel that lists the `most` best-scoring positions, in ascending order. One block for each score row.
struct KeepBestArgs {
  static constexpr Kernel kKernel{"KeepBest", 512};
  KeySource keys;
  int most;
  int first_row;
  View scores;
  std::int32_t* positions;
};

}  // namespace moiety::cuda
