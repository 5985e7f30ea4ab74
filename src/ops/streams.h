#pragma once

#include "base/tensor.h"

// The arguments of the operations on a residual of several streams, which are the heads of a tensor.

namespace moiety {

inline constexpr int kMaxStreams = 8;

// The parameters of a manifold-constrained hyper-connection (mHC). They turn a row of logits into weights:
// for n streams, n by which a sublayer reads them, n by which it writes to them, and an n x n matrix that
// mixes them. A row may end after the first n.
struct HyperWeights {
  Tensor bias;    // One for each logit.
  Tensor scales;  // One for each of the three parts.
  float norm_epsilon = 0;
  float epsilon = 0;
  int sinkhorn_iterations = 0;
};

}  // namespace moiety
