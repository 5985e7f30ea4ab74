#pragma once

#include "base/split.h"
#include "ops/cuda/kernels/rows.h"

// The attention kernels. Keys form spans that start at fixed positions, and span s belongs to way s % ways.
// A block takes one way for a tile of queries, and folds its spans in order into a running state. The ways
// are merged in order at the end. So a long context keeps many blocks busy, and neither the bits nor the grid
// depend on its length or on the batch.

namespace moiety::cuda {

inline constexpr int kSpanKeys = 256;
inline constexpr int kTileQueries = 16;
inline constexpr int kAttentionThreads = 128;

// Where a sequence's keys are.
struct KeySource {
  const AttentionSegment* segments;
  int segment_count;
  // Without pages, position p is row p - first_position of `rows`, which has heads.
  const std::int32_t* pages;
  int first_position = 0;
  View rows;
  int heads;
};

// For each row from `rows.first` on, each head and each way: the largest score, the sum of the weights
// relative to it, and the weighted values.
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

// The grid is the state's rows, by the tiles of a row's heads, by the ways.
struct AttendArgs {
  static constexpr Kernel kKernel{"Attend", kAttentionThreads, 3};
  View queries;
  KeySource keys;
  int value_offset;
  float score_scale;
  int window;
  const std::int32_t* selected;
  int most_selected;
  int planes;  // Of an fp32 operand.
  AttentionState state;
  // A call may take only some keys, from the start of a span on. One that starts at 0 resets the state.
  int end_position;
};

struct MergeWaysArgs {
  static constexpr Kernel kKernel{"MergeWays", kRowThreads};
  KeySource keys;
  AttentionState state;
  const float* sinks;
  float value_scale;
  View out;
};

// The first segment's cached rows, from the source's first position on.
struct ReadCacheArgs {
  static constexpr Kernel kKernel{"ReadCache", kRowThreads};
  KeySource keys;
  float scale;
  View out;
};

// The grid is the scores' rows, by any number of ways.
struct ScoreIndexArgs {
  static constexpr Kernel kKernel{"ScoreIndex", kAttentionThreads};
  View queries;
  View weights;
  KeySource keys;  // From the index key's column on.
  int most;
  int first_row;
  View scores;
};

// A block for each row of the scores.
struct KeepBestArgs {
  static constexpr Kernel kKernel{"KeepBest", 512};
  KeySource keys;
  int most;
  int first_row;
  View scores;
  std::int32_t* positions;
};

}  // namespace moiety::cuda
