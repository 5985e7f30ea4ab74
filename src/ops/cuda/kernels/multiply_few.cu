// The GEMM kernel for few rows, as in decode.

#include "ops/cuda/kernels/multiply.cuh"

namespace moiety::cuda {
namespace {

constexpr int kFewFragments = kFewRows / kFragmentRows;

// A tile's inputs, read from global memory. The caches hold so few rows, and no two warps read the same ones.
class GlobalInputs {
 public:
  static constexpr int kMostSlots = 6;

  MOIETY_DEVICE GlobalInputs(const Task& task, int planes)
      : first_{{}, /*are_shared=*/false, task.tile.entries.count, kStepCols, planes, task.product.x.cols} {
    MOIETY_UNROLL
    for (int f = 0; f < kFewFragments; ++f)
      first_.starts[f] = Opaque(task.InputsOf(f * kFragmentRows + LaneGroup()) + 8 * LaneQuarter());
  }

  template <int kSteps>
  MOIETY_DEVICE void Fetch(int, int) const {}
  MOIETY_DEVICE static void Sync() { __syncwarp(); }

  template <int kSteps>
  MOIETY_DEVICE StageInputs<kFewFragments> At(unsigned stage, int) const {
    StageInputs<kFewFragments> inputs = first_;
    MOIETY_UNROLL
    for (int f = 0; f < kFewFragments; ++f) {
      inputs.starts[f] += std::size_t{stage} * kSteps * kStepCols;
      MOIETY_UNROLL
      for (int step = 0; step < kSteps; ++step) inputs.loaded[f][step] = inputs.Load<uint4>(f, step, 0, 0);
    }
    return inputs;
  }

 private:
  StageInputs<kFewFragments> first_;
};

// A warp's shared memory.
union FewMemory {
  WeightRing weights;
  float sums[kFewRows][kFewOutputs + 1];  // The padding spreads a warp's stores over the banks.
};

}  // namespace

// Each warp takes one part of the columns (split-K), so that even a small matrix keeps many loads in flight.
MOIETY_KERNEL(MultiplyFew) {
  static_assert(MultiplyFewArgs::kKernel.threads == kParts * kWarp && kFewOutputs == kWarpOutputs);
  auto& parts = LargeShared<std::array<FewMemory, kParts>>();
  static_assert(sizeof(parts) == MultiplyFewArgs::kKernel.shared_bytes);
  FewMemory& own = parts[Warp()];
  ForEachTask<kFewRows, kFewOutputs>(args, [&](const Task& task) {
    const Matrix weights = task.weights;  // A copy, so that no load of a field waits for another.
    Sums sums[kFewFragments];
    if (task.first_output < weights.rows) {
      const int planes = InputPlanes(weights, args.rounds);
      const GlobalInputs inputs(task, planes);
      WithFormat(weights, planes, [&]<class Format>() {
        const int end = FirstStage<Format>(weights, Warp() + 1);
        Pipeline<Format, GlobalInputs>(weights, task.first_output, inputs, own.weights,
                                       FirstStage<Format>(weights, Warp()), end)
            .SumUntil(end, sums);
      });
    }
    __syncwarp();
    ForEachSum(sums, [&](int row, int output, float sum) { own.sums[row][output] = sum; });
    __syncthreads();
    for (int row = Warp(); row < task.tile.entries.count; row += Warps()) {
      float total = 0;
      for (const FewMemory& part : parts) total += part.sums[row][Lane()];
      task.Finish(row, task.first_output + Lane(), total);
    }
    __syncthreads();
  });
}

}  // namespace moiety::cuda
