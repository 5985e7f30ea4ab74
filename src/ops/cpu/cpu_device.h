#pragma once

#include <algorithm>

#include "base/arena.h"
#include "base/mapping.h"
#include "base/thread_pool.h"
#include "ops/cpu/kernels.h"
#include "ops/device.h"

// The CPU back end.

namespace moiety::cpu {

// The state that a CPU device's operations share: kernels, threads and scratch memory.
class Context {
 public:
  // The least size of the shared scratch. Operations work through a batch of any size in slabs that fit it.
  static constexpr std::int64_t kSharedScratchBytes = 32 << 20;

  Context(ThreadPool& threads, Precision precision, Isa chosen);

  // SharedScratch and ThreadScratch return an empty arena each time. Scratch holds nothing between
  // operations.
  Arena SharedScratch() const { return Arena({shared_scratch_.data(), shared_scratch_bytes()}); }
  Arena ThreadScratch(int thread) const {
    return Arena({thread_scratch_.data() + thread * kThreadScratchBytes, kThreadScratchBytes});
  }

  // Attention needs room for a few tasks of each thread.
  std::int64_t shared_scratch_bytes() const {
    return std::max(kSharedScratchBytes, std::int64_t{pool.threads()} << 20);
  }
  // Returns how many tasks a loop should have, so that the threads end at about the same time.
  int enough_tasks() const { return pool.threads() == 1 ? 1 : 6 * pool.threads(); }

  // Returns the GEMM kernel for `weights` at this device's precision.
  Product ProductFor(const Matrix& weights) const;
  // Returns whether two matrices can read the same staged inputs.
  bool StagesAlike(const Matrix& first, const Matrix& second) const;
  // Stages a row of inputs for a GEMM with `weights`: reorders, scales, rotates and quantises it as needed.
  void Stage(const void* source, DType dtype, int cols, const Matrix& weights, const InputForm& form,
             StagedRow target, Arena scratch) const;
  // Stages a range of fp32 columns that are in the matrix's input order already. The range begins at the
  // start of a strip. Overwrites `values`, which must have room for whole strips.
  void StageInPlace(float* values, Range cols, const Matrix& weights, const InputForm& form,
                    StagedRow target) const;
  // Runs Product::multiply, and adds the bias.
  void Multiply(const Product& product, const StagedRows& x, const Matrix& weights, Range outputs,
                FloatRows out, const std::byte* next_weights) const;
  // Returns the narrowest strip into which a row of inputs can be cut for StageInPlace.
  int StripFor(const Matrix& weights) const;

  // Calls body(row) for each row. Uses several threads only when there is enough work to pay for it; `cols`
  // is the cost of a row.
  void ForEachRow(int rows, std::int64_t cols, FunctionRef<void(int row)> body) const;

  ThreadPool& pool;
  const Isa isa;
  const RowKernels row;
  const QuantizeKernels quantize;
  const AttentionKernels attention;
  const RecurrentKernels recurrent;

 private:
  static constexpr std::int64_t kThreadScratchBytes = 32 << 20;

  bool RoundsToFp8(const Matrix& weights) const {
    return precision_ == Precision::kAuto && weights.rounding == InputRounding::kFp8;
  }

  Precision precision_;
  GemmKernels float_gemm_;
  GemmKernels integer_gemm_;
  Mapping shared_scratch_;
  Mapping thread_scratch_;
};

// The Device that computes on the host's cores. Its operations are defined in the *_ops.cpp files.
class CpuDevice final : public Device {
 public:
  CpuDevice(ThreadPool& pool, Precision precision, Isa isa) : context_(pool, precision, isa) {}

  std::string_view kernels() const override { return Name(context_.isa); }
  DeviceMemory Allocate(std::int64_t bytes) override;

  void Embed(const Matrix& table, int first_token, DeviceInts tokens, float scale, Tensor out) override;
  void Copy(Tensor source, Tensor target) override;
  void GatherRows(Tensor source, DeviceInts rows, Tensor target) override;
  void Clamp(Tensor x, float limit) override;
  void GateRows(Tensor logits, Tensor x) override;
  void Apply(const Pointwise& f, Tensor x) override;
  void Gate(const Pointwise& f, Tensor gates, Tensor x) override;
  void Add(Tensor x, float scale, Tensor sum) override;
  void Normalize(Tensor x, const NormWeights& norm, Tensor out) override;
  void AddAndNormalize(Tensor residual, Tensor delta, float delta_scale, const NormWeights& norm,
                       Tensor out) override;

  void Linear(Tensor x, const Matrix& weights, Tensor out) override;
  void LinearPerHead(Tensor x, DeviceSpan<Matrix> weights, Tensor out) override;
  void DenseFfn(Tensor x, const Ffn& ffn, Tensor out) override;
  void GroupedFfn(std::span<const Tensor> inputs, const RowGroups& groups, DeviceSpan<Ffn> ffns, Tensor out,
                  const DenseRows& dense) override;

  void RopeAngles(DeviceInts positions, Tensor frequencies, float scale, Tensor angles) override;
  void Rope(Tensor angles, RopeStyle style, Tensor x) override;
  void StoreInCache(Tensor x, DeviceInts slots, const KvCache& cache, int first_col) override;
  void PagedAttention(Tensor queries, const AttentionArgs& args, Tensor out) override;
  void ExpandedAttention(Tensor queries, const AttentionArgs& args, const LatentExpansion& expansion,
                         Tensor out) override;
  void SelectPositions(const IndexQueries& queries, const AttentionArgs& args, const Selection& out) override;

  void Convolve(Tensor x, const Convolution& convolution, const StateArgs& state, Tensor out) override;
  void Decays(const DecayWeights& weights, Tensor logits) override;
  void DeltaRule(const DeltaInputs& in, const StateArgs& state, Tensor out) override;
  void StorePooled(Tensor values, Tensor logits, const Pooling& pooling, const StateArgs& state,
                   DeviceInts pages, const KvCache& cache) override;

  void WeighStreams(Tensor streams, const HyperWeights& weights, Tensor logits) override;
  void MergeStreams(Tensor streams, Tensor weights, Tensor out) override;
  void WriteStreams(Tensor x, Tensor weights, Tensor mix, Tensor streams) override;
  void ScoreStreams(Tensor keys, Tensor streams, Tensor out) override;

  void Route(Tensor logits, const RouterConfig& config, const RouterTables& tables,
             const Routing& out) override;
  void ForceRouting(ForcedRouting kind, int experts, const Routing& routing) override;
  void CountTokens(const Routing& routing, DeviceInts counts) override;
  void PlanDispatch(const Routing& routing, const ShardRoutes& routes, const ExchangeContext& exchange,
                    const DispatchMessage& message, DeviceSpan<RowRef> places) override;
  void GroupByExpert(std::span<const DispatchMessage> messages, DeviceInts local_index,
                     const ExchangeContext& exchange, const ExpertGroups& out) override;
  void Combine(std::span<const Tensor> results, DeviceSpan<RowRef> places, Tensor weights, int slices,
               Tensor addend, Tensor out) override;

 private:
  void CopyIn(const void* host, std::int64_t bytes, void* target) override;
  void CopyOut(const void* source, std::int64_t bytes, void* host) override;

  Context context_;
};

}  // namespace moiety::cpu
