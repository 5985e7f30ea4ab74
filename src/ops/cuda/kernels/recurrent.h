#pragma once

#include "ops/cuda/kernels/arguments.h"
#include "ops/recurrent.h"

// The kernels that carry a state, which the matching methods of Device document. All but Decays have a block
// along x for each piece of each segment.
//
// A chain is a segment and those that continue it. The block of its first segment takes the piece through the
// whole chain, and each thread reads only state that it alone writes, so a slot may be both source and
// target. Results that do not depend on the state are spread over the blocks along y.

namespace moiety::cuda {

struct ConvolveArgs {
  static constexpr Kernel kKernel{"Convolve", Convolution::kPieceChannels};
  static constexpr int kTileRows =
      16;  // The consecutive rows that a block takes, whose inputs overlap in L1.
  View x;
  View taps;
  int dilation;
  int piece_channels;
  StateArgs state;
  View out;
};

// Takes any grid.
struct DecaysArgs {
  static constexpr Kernel kKernel{"Decays", 128};
  const float* bias;
  const float* rates;
  bool is_bounded;
  float lower_bound;
  View logits;
};

// The arguments of the delta rule's two kernels. Each takes keys of as many columns as it has threads.
struct DeltaArgs {
  View queries;
  View keys;
  View values;
  View decays;
  View betas;
  StateArgs state;
  View out;
};
struct DeltaRuleArgs : DeltaArgs {
  static constexpr Kernel kKernel{"DeltaRule", 128, 3};
};
struct WideDeltaRuleArgs : DeltaArgs {
  static constexpr Kernel kKernel{"WideDeltaRule", 512};
};

struct StorePooledArgs {
  static constexpr Kernel kKernel{"StorePooled", 256};
  static constexpr int kMaxCols = 4096;  // An entry is put together in shared memory.
  View values;
  View logits;  // Has no columns if the mean is a plain one.
  View bias;
  int cols;
  int open_groups;  // The groups that a position is part of: 2 if they overlap, else 1.
  int ratio;
  const float* gain;  // Null if there is no norm.
  float epsilon;
  View frequencies;
  float amplitude;
  RopeStyle style;
  int first_rotated_col;
  StateArgs state;
  const std::int32_t* pages;
  View cache;
  std::int64_t page_bytes;
  float inverse_scale;
};

}  // namespace moiety::cuda
