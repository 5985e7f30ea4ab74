#pragma once

#include "base/arena.h"
#include "base/mapping.h"
#include "base/thread_pool.h"
#include "ops/cpu/kernels.h"
#include "ops/device.h"

namespace moiety::cpu {

// What the operations of a CPU device share: kernels, threads and scratch memory.
class Context {
 public:
  // Operations work through large batches in slabs that fit this, whatever the batch size.
  static constexpr std::int64_t kSharedScratchBytes = 32 << 20;

  Context(ThreadPool& threads, Precision precision, Isa isa);

  // Each call starts afresh: scratch holds nothing between operations, or between a thread's tasks.
  Arena SharedScratch() const { return Arena({shared_scratch_.data(), kSharedScratchBytes}); }
  Arena ThreadScratch(int thread) const {
    return Arena({thread_scratch_.data() + thread * kThreadScratchBytes, kThreadScratchBytes});
  }

  // Room for `rows` inputs of `weights`, in the form that its kernel takes.
  StagedRows TakeStaged(Arena& arena, int rows, const Matrix& weights) const;
  std::int64_t StagedStride(const Matrix& weights) const;

  // Calls body(row) for each row. Rows are shared out only when there is enough work to pay for it.
  void ForEachRow(int rows, std::int64_t cols, FunctionRef<void(int row)> body) const;

  ThreadPool& pool;
  const RowKernels row;
  const GemmKernels gemm;
  const AttentionKernels attention;

 private:
  static constexpr std::int64_t kThreadScratchBytes = 32 << 20;

  bool Quantizes(const Matrix& weights) const {
    return precision_ == Precision::kAuto && weights.dtype == DType::kI8;
  }

  Precision precision_;
  Mapping shared_scratch_;
  Mapping thread_scratch_;
};

// The operations are defined in row_ops.cpp, matrix_ops.cpp, attention_ops.cpp and expert_ops.cpp.
class CpuDevice final : public Device {
 public:
  CpuDevice(ThreadPool& pool, Precision precision, Isa isa) : isa_(isa), context_(pool, precision, isa) {}

  std::string_view kernels() const override { return Name(isa_); }
  DeviceMemory Allocate(std::int64_t bytes) override;

  void Embed(const Matrix& table, int first_token, DeviceInts tokens, float scale, Tensor out) override;
  void Copy(Tensor source, Tensor target) override;
  void GatherRows(Tensor source, DeviceInts rows, Tensor target) override;
  void AddBias(Tensor bias, Tensor x) override;
  void Add(Tensor x, float scale, Tensor sum) override;
  void RmsNorm(Tensor x, const NormWeights& norm, Tensor out) override;
  void AddRmsNorm(Tensor residual, Tensor delta, float delta_scale, const NormWeights& norm,
                  Tensor out) override;

  void Linear(Tensor x, const Matrix& weights, Tensor out) override;
  void LinearPerHead(Tensor x, DeviceSpan<Matrix> weights, Tensor out) override;
  void DenseFfn(Tensor x, const Ffn& ffn, Tensor out) override;
  void GroupedFfn(std::span<const Tensor> inputs, const RowGroups& groups, DeviceSpan<Ffn> ffns,
                  Tensor out) override;

  void RopeAngles(DeviceInts positions, Tensor frequencies, float scale, Tensor angles) override;
  void Rope(Tensor angles, RopeStyle style, Tensor x) override;
  void StoreInCache(Tensor x, DeviceInts slots, const KvCache& cache, int first_col) override;
  void PagedAttention(Tensor queries, const AttentionArgs& args, Tensor out) override;
  void ExpandedAttention(Tensor queries, const AttentionArgs& args, const LatentExpansion& expansion,
                         Tensor out) override;

  void Route(Tensor logits, const RouterConfig& config, Tensor bias, const Routing& out) override;
  void ForceRouting(ForcedRouting kind, int experts, const Routing& routing) override;
  void CountTokens(const Routing& routing, DeviceInts counts) override;
  void PlanDispatch(const Routing& routing, const UnitRoutes& routes, const ExchangeContext& exchange,
                    const DispatchMessage& message, DeviceSpan<RowRef> places) override;
  void GroupByExpert(std::span<const DispatchMessage> messages, DeviceInts local_index,
                     const ExchangeContext& exchange, const ExpertGroups& out) override;
  void Combine(std::span<const Tensor> results, DeviceSpan<RowRef> places, Tensor weights, int slices,
               Tensor addend, Tensor out) override;

 private:
  void CopyIn(const void* host, std::int64_t bytes, void* target) override;
  void CopyOut(const void* source, std::int64_t bytes, void* host) override;

  Isa isa_;
  Context context_;
};

}  // namespace moiety::cpu
