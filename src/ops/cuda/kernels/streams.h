#pragma once

#include "ops/cuda/kernels/arguments.h"
#include "ops/streams.h"

// The kernels for a residual of several streams, which the matching methods of Device document.

namespace moiety::cuda {

// Takes one block for each row.
struct WeighStreamsArgs {
  static constexpr Kernel kKernel{"WeighStreams", 256};
  View streams;
  const float* bias;
  const float* scales;
  float norm_epsilon;
  float epsilon;
  int sinkhorn_iterations;
  View logits;
};

// Takes any grid.
struct MergeStreamsArgs {
  static constexpr Kernel kKernel{"MergeStreams", 128};
  View streams;
  View weights;
  View out;
};

// Takes any grid.
struct WriteStreamsArgs {
  static constexpr Kernel kKernel{"WriteStreams", 128};
  View x;
  View weights;
  View mix;  // Has no columns for the identity.
  View streams;
};

// Takes one block for each stream of each row.
struct ScoreStreamsArgs {
  static constexpr Kernel kKernel{"ScoreStreams", 128};
  View keys;
  View streams;
  View out;
};

}  // namespace moiety::cuda
