#pragma once

#include "ops/all_to_all.h"
#include "ops/cuda/kernels/arguments.h"

// The kernels of the dispatch/combine library. Their blocks loop over the work.

namespace moiety::cuda {

inline constexpr int kAllToAllThreads = 128;

struct NumberTokensArgs : all_to_all::SendTokens {
  static constexpr Kernel kKernel{"NumberTokens", kAllToAllThreads};
};
struct PackTokensArgs : all_to_all::SendTokens {
  static constexpr Kernel kKernel{"PackTokens", kAllToAllThreads};
};
// One block.
struct CountArrivalsArgs : all_to_all::CountTokens {
  static constexpr Kernel kKernel{"CountArrivals", kAllToAllThreads};
};
// The grid's y is the source.
struct UnpackTokensArgs : all_to_all::ReceiveTokens {
  static constexpr Kernel kKernel{"UnpackTokens", kAllToAllThreads};
};
struct PackResultsArgs : all_to_all::SendResults {
  static constexpr Kernel kKernel{"PackResults", kAllToAllThreads};
};
struct AddResultsArgs : all_to_all::SumResults {
  static constexpr Kernel kKernel{"AddResults", kAllToAllThreads};
};

}  // namespace moiety::cuda
