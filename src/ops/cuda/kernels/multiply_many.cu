// The GEMM kernel for many rows, as in prefill.

#include "ops/cuda/kernels/multiply.cuh"

namespace moiety::cuda {

// A warp takes 32 outputs, and uses each weight that it has widened for 64 rows. The warps share those rows
// through the L1 cache. Registers hold the sums of a group and of a part, so the totals go to shared memory.
MOIETY_KERNEL(MultiplyMany) {
  static_assert(MultiplyManyArgs::kKernel.threads == kManyOutputs && kWarpOutputs == kWarp);
  struct Totals {
    float of[kManyRows][kManyOutputs + 1];  // The padding spreads a warp's sums over the banks.
  };
  auto& totals = Shared<Totals>();
  ForEachTask<kManyRows, kManyOutputs>(args, [&](const Task& task) {
    const int own = Warp() * kWarpOutputs;
    for (auto& row : totals.of) row[Thread()] = 0;
    __syncwarp();
    MOIETY_NO_UNROLL
    for (int part = 0; part < kParts; ++part) {
      Sums sums[kManyRows / kFragmentRows];
      SumPart</*kLines=*/4, /*kHasPlanes=*/false>(task, task.first_output + own, part, sums);
      ForEachSum(sums, [&](int row, int output, float sum) { totals.of[row][own + output] += sum; });
    }
    __syncwarp();
    for (int row = 0; row < task.tile.entries.count; ++row)
      task.Finish(row, task.first_output + Thread(), totals.of[row][Thread()]);
  });
}

}  // namespace moiety::cuda
