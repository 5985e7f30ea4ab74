#pragma once

#include "ops/cuda/kernels/arguments.h"
#include "ops/post.h"

// The kernels of the dispatch/combine library. Their blocks loop over the work.

namespace moiety::cuda {

inline constexpr int kPostThreads = 128;

struct NumberTokensArgs : post::SendTokens {
  static constexpr Kernel kKernel{"NumberTokens", kPostThreads};
};
struct PackTokensArgs : post::SendTokens {
  static constexpr Kernel kKernel{"PackTokens", kPostThreads};
};
// One block.
struct CountArrivalsArgs : post::CountTokens {
  static constexpr Kernel kKernel{"CountArrivals", kPostThreads};
};
// The grid's y is the source.
struct UnpackTokensArgs : post::ReceiveTokens {
  static constexpr Kernel kKernel{"UnpackTokens", kPostThreads};
};
struct PackResultsArgs : post::SendResults {
  static constexpr Kernel kKernel{"PackResults", kPostThreads};
};
struct AddResultsArgs : post::SumResults {
  static constexpr Kernel kKernel{"AddResults", kPostThreads};
};

}  // namespace moiety::cuda
