#pragma once

#include "base/split.h"
#include "ops/cuda/kernels/rows.h"

// The attention kernels. The keys are split several ways, as in split-KV decoding: they form spans that start
// at fixed positions, and span s belongs to way s % ways. A block takes one way for a tile of queries, and
// folds its spans in order into an online softmax. The ways are merged in order at the end. So a long context
// keeps many blocks busy, and neither the bits nor the grid depend on its length or on the batch.

namespace moiety::cuda {

inline constexpr int kSpanKeys = 256;
inline constexpr int kTileQueries = 16;
inline constexpr int kAttentionThreads = 128;

// The location of the sequences' keys and values: the paged KV cache, or a contiguous buffer.
struct KeySource {
  const AttentionSegment* segments;
  int segment_count;
  // Without pages, position p is row p - first_position of `rows`, which has heads.
  const std::int32_t* pages;
  int first_position = 0;
  View rows;
  int heads;
  std::int64_t page_bytes = 0;
  int ratio = 1;  // As in KvCache.
};

// The state of the online softmax. For each row from `rows.first` on, each head and each way, it holds the
// largest score, the sum of the weights relative to that, and the weighted sum of the values.
struct AttentionState {
  float* data;
  Range rows;
  int heads;
  int ways;
  int value_cols;

  constexpr float* Of(int row, int head, int way) const {
    return data + ((std::int64_t{row - rows.first} * heads + head) * ways + way) * (2 + value_cols);
  }
};

// A kernel that folds keys and values into `state`. The grid is (state rows, tiles of a row's heads, ways).
struct AttendArgs {
  static constexpr Kernel kKernel{"Attend", kAttentionThreads, 3};
  View queries;
  KeySource keys;
  int value_offset;
  float score_scale;
  int window;
  const std::int32_t* selected;
  int most_selected;
  int selected_group;
  int planes;  // How many BF16 terms an fp32 operand is split into.
  AttentionState state;
  // A launch may cover only the keys in [keys.first_position, end_position), which must begin at the start of
  // a span. A launch that begins at 0 resets the state.
  int end_position;
};

// A kernel that merges the ways' states with the attention sinks, or with the result that the call resumes
// from, and writes the normalised output. A warp takes a head of a row.
struct MergeWaysArgs {
  static constexpr Kernel kKernel{"MergeWays", kRowThreads};
  KeySource keys;
  AttentionState state;
  const float* sinks;
  float value_scale;
  View out;
  View log_sums;  // Has no data if the caller wants none.
  bool resumes = false;
};

// A kernel that widens the first segment's KV cache rows to fp32, from `keys.first_position` on.
struct ReadCacheArgs {
  static constexpr Kernel kKernel{"ReadCache", kRowThreads};
  KeySource keys;
  float scale;
  View out;
};

// A kernel that computes the index scores of sparse attention. The grid is (score rows, any number of ways).
struct ScoreIndexArgs {
  static constexpr Kernel kKernel{"ScoreIndex", kAttentionThreads};
  View queries;
  View weights;  // Has no data if every weight is 1.
  KeySource keys;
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
