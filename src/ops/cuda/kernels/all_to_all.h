#pragma once

#include "ops/all_to_all.h"
#include "ops/cuda/kernels/arguments.h"

// The kernels of the dispatch/combine library, whose thread blocks loop over the work. A "receive block" is
// the rows for one expert or one rank, as ops/all_to_all.h describes.

namespace moiety::cuda {

inline constexpr int kAllToAllThreads = 128;

// A kernel that numbers the tokens within each receive block, and writes each block's count.
struct NumberTokensArgs : all_to_all::SendTokens {
  static constexpr Kernel kKernel{"NumberTokens", kAllToAllThreads};
};
// A kernel that writes the tokens into the dispatch message, quantised if the plan says so.
struct PackTokensArgs : all_to_all::SendTokens {
  static constexpr Kernel kKernel{"PackTokens", kAllToAllThreads};
};
// A kernel that counts the rows from each rank, and finds where they start. Runs as one thread block.
struct CountArrivalsArgs : all_to_all::CountTokens {
  static constexpr Kernel kKernel{"CountArrivals", kAllToAllThreads};
};
// A kernel that copies the peers' tokens into the receive blocks. The grid's y is the source rank.
struct UnpackTokensArgs : all_to_all::ReceiveTokens {
  static constexpr Kernel kKernel{"UnpackTokens", kAllToAllThreads};
};
// A kernel that writes the experts' outputs into the combine message.
struct PackResultsArgs : all_to_all::SendResults {
  static constexpr Kernel kKernel{"PackResults", kAllToAllThreads};
};
// A kernel that sums each token's results from the peers' combine messages.
struct AddResultsArgs : all_to_all::SumResults {
  static constexpr Kernel kKernel{"AddResults", kAllToAllThreads};
};

// Kernels that check the runs of opaque rows, and list their moves. Each runs as one thread block.
struct PlanSentRunsArgs : all_to_all::SendRuns {
  static constexpr Kernel kKernel{"PlanSentRuns", kAllToAllThreads};
};
struct PlanReceivedRunsArgs : all_to_all::ReceiveRuns {
  static constexpr Kernel kKernel{"PlanReceivedRuns", kAllToAllThreads};
};
// A kernel that carries out the plan's moves, a row for each thread block at a time.
struct MoveRunsArgs {
  static constexpr Kernel kKernel{"MoveRuns", kAllToAllThreads};
  all_to_all::RawPlan plan;
  std::byte* target;
};

}  // namespace moiety::cuda
