// The GEMM kernel for many rows, as in prefill.

#include "ops/cuda/kernels/multiply.cuh"

namespace moiety::cuda {
namespace {

constexpr int kManyFragments = kManyRows / kFragmentRows;
constexpr int kManyWarps = kManyOutputs / kWarpOutputs;

// A tile's inputs, which the block copies to shared memory for all of its warps.
class SharedInputs {
 public:
  static constexpr int kMostSlots = 3;
  // By slot, step, row and column. A fragment's step is contiguous, so reading it has no bank conflicts.
  using Ring = std::uint16_t[kMostSlots][kMostStageSteps][kManyRows][kStepCols];

  MOIETY_DEVICE SharedInputs(const Task& task, Ring& ring)
      : ring_(ring),
        sources_{Opaque(task.InputsOf(Row()) + Col()), Opaque(task.InputsOf(Row() + kHalfRows) + Col())},
        rows_(task.tile.entries.count) {}

  template <int kSteps>
  MOIETY_DEVICE void Fetch(unsigned stage, int slot) const {
    MOIETY_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (half > 0 && rows_ <= kHalfRows) return;
      const std::uint16_t* source = sources_[half] + stage * kSteps * kStepCols;
      MOIETY_UNROLL
      for (int step = 0; step < kSteps; ++step)
        CopyAsync(&ring_[slot][step][half * kHalfRows + Row()][Col()], source + step * kStepCols);
    }
  }

  MOIETY_DEVICE static void Sync() { __syncthreads(); }

  template <int kSteps>
  MOIETY_DEVICE StageInputs<kManyFragments> At(int, int slot) const {
    StageInputs<kManyFragments> inputs{{}, /*are_shared=*/true, rows_, kManyRows * kStepCols};
    MOIETY_UNROLL
    for (int f = 0; f < kManyFragments; ++f)
      inputs.starts[f] = &ring_[slot][0][f * kFragmentRows][0] + 8 * Lane();
    return inputs;
  }

 private:
  static constexpr int kHalfRows = kManyRows / 2;

  // The place of the 16 bytes that the thread copies in each half of a step.
  MOIETY_DEVICE static int Row() { return Thread() / 4; }
  MOIETY_DEVICE static int Col() { return Thread() % 4 * 8; }

  Ring& ring_;
  const std::uint16_t* sources_[2];
  int rows_;
};

// A block's sums of the parts so far. Registers cannot hold them beside the sums of one part.
class Totals {
 public:
  MOIETY_DEVICE void Clear() {
    ForEachFour([](int, Four& four) { four = {}; });
  }

  MOIETY_DEVICE void Add(const Sums (&sums)[kManyFragments]) {
    ForEachFour([&](int j, Four& four) {
      Four total = four;
      MOIETY_UNROLL
      for (int o = 0; o < kLaneOutputs; ++o) total.of[o] += sums[j / 2].of[o][j % 2];
      four = total;
    });
  }

  MOIETY_DEVICE float At(int row, int output) const {
    return rows_[row][output / kLaneOutputs].of[output % kLaneOutputs];
  }

 private:
  struct alignas(16) Four {
    float of[kLaneOutputs];
  };

  // Calls body(j, totals) for the lane's outputs of each of its rows.
  template <class Body>
  MOIETY_DEVICE void ForEachFour(const Body& body) {
    MOIETY_UNROLL
    for (int j = 0; j < 2 * kManyFragments; ++j)
      body(j, rows_[j / 2 * kFragmentRows + 2 * LaneQuarter() + j % 2][Thread() / 4]);
  }

  Four rows_[kManyRows][kManyOutputs / kLaneOutputs + 1];  // The padding spreads the rows over the banks.
};

// A block's shared memory.
struct ManyMemory {
  WeightRing weights[kManyWarps];
  SharedInputs::Ring inputs;
  Totals totals;
};

}  // namespace

// A warp takes 32 outputs, and uses each weight that it has widened for 64 rows.
MOIETY_KERNEL(MultiplyMany) {
  static_assert(MultiplyManyArgs::kKernel.threads == kManyOutputs && kWarpOutputs == kWarp);
  static_assert(sizeof(ManyMemory) == MultiplyManyArgs::kKernel.shared_bytes);
  auto& memory = LargeShared<ManyMemory>();
  ForEachTask<kManyRows, kManyOutputs>(args, [&](const Task& task) {
    const Matrix weights = task.weights;  // A copy, so that no load of a field waits for another.
    memory.totals.Clear();
    if (task.first_output < weights.rows) {
      const SharedInputs inputs(task, memory.inputs);
      WithFormat(weights, /*planes=*/1, [&]<class Format>() {
        Pipeline<Format, SharedInputs> pipeline(weights, task.first_output + Warp() * kWarpOutputs, inputs,
                                                memory.weights[Warp()], 0,
                                                FirstStage<Format>(weights, kParts));
        MOIETY_NO_UNROLL
        for (int part = 0; part < kParts; ++part) {
          Sums sums[kManyFragments];
          pipeline.SumUntil(FirstStage<Format>(weights, part + 1), sums);
          memory.totals.Add(sums);
        }
      });
    }
    __syncwarp();
    for (int row = 0; row < task.tile.entries.count; ++row)
      task.Finish(row, task.first_output + Thread(), memory.totals.At(row, Thread()));
    __syncthreads();
  });
}

}  // namespace moiety::cuda
