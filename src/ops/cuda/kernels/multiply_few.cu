// The GEMM kernel for few rows, as in decode.

#include "ops/cuda/kernels/multiply.cuh"

namespace moiety::cuda {

// Each warp takes one part of the columns (split-K), so that even a small matrix keeps many loads in flight.
MOIETY_KERNEL(MultiplyFew) {
  static_assert(MultiplyFewArgs::kKernel.threads == kParts * kWarp && kFewOutputs == kWarpOutputs);
  struct Parts {
    float of[kParts][kFewRows][kFewOutputs + 1];  // The padding spreads a warp's stores over the banks.
  };
  auto& parts = Shared<Parts>();
  ForEachTask<kFewRows, kFewOutputs>(args, [&](const Task& task) {
    Sums sums[kFewRows / kFragmentRows];
    SumPart</*kLines=*/8, /*kHasPlanes=*/true>(task, task.first_output, Warp(), sums);
    ForEachSum(sums, [&](int row, int output, float sum) { parts.of[Warp()][row][output] = sum; });
    __syncthreads();
    for (int row = Warp(); row < task.tile.entries.count; row += Warps()) {
      float total = 0;
      for (const auto& part : parts.of) total += part[row][Lane()];
      task.Finish(row, task.first_output + Lane(), total);
    }
    __syncthreads();
  });
}

}  // namespace moiety::cuda
