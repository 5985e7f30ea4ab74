#pragma once

#include "ops/cuda/context.h"

namespace moiety::cuda {

// The CUDA implementation of Accelerator. Its operations are defined in the *_ops.cpp files, which launch the
// kernels in kernels/.
class CudaDevice final : public Accelerator {
 public:
  CudaDevice(Gpu& gpu, Precision precision, int scratch_bytes) : context_(gpu, precision, scratch_bytes) {}

  std::string_view kernels() const override { return context_.gpu.architecture(); }
  std::string identity() const override { return context_.gpu.identity(); }
  std::int64_t FreeMemory() const override { return context_.FreeMemory(); }
  std::uint64_t progress() const override { return context_.queue->progress(); }

  void Synchronize() override { context_.queue->Synchronize(); }
  std::shared_ptr<void> Follow(void* stream) override {
    return context_.queue->Follow(static_cast<CUstream>(stream));
  }

  void CopyWithin(DeviceInts source, DeviceInts target) override {
    context_.queue->Copy(source.address(), source.size() * sizeof(std::int32_t), target.address());
  }

  DeviceMemory Allocate(std::int64_t bytes) override { return Zeroed(context_.queue->Allocate(bytes)); }
  ExportedMemory Export(std::int64_t bytes) override {
    ExportedMemory exported = context_.queue->Export(bytes);
    return {Zeroed(std::move(exported.memory)), std::move(exported.handle)};
  }
  DeviceMemory Import(const FileDescriptor& handle, std::int64_t bytes) override {
    return context_.queue->Import(handle, bytes);
  }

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

  void SampleTokens(Tensor logits, std::span<const SamplerArgs> samplers, std::int32_t* tokens) override;

 private:
  void CopyIn(const void* host, std::int64_t bytes, void* target) override {
    context_.Upload(host, bytes, target);
  }
  void CopyOut(const void* source, std::int64_t bytes, void* host) override {
    context_.queue->Download(source, bytes, host);
  }
  DeviceMemory Zeroed(DeviceMemory memory) {
    context_.queue->Zero(memory.bytes);
    return memory;
  }

  Context context_;
};

}  // namespace moiety::cuda
