#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "base/arena.h"
#include "base/function_ref.h"
#include "base/tensor.h"
#include "ops/attention.h"
#include "ops/matrix.h"
#include "ops/pointwise.h"
#include "ops/recurrent.h"
#include "ops/routing.h"
#include "ops/streams.h"

namespace moiety {

// How far a device may round activations.
enum class Precision {
  kAuto,     // BF16 in the cache and on the wire; activations are rounded as InputRounding allows.
  kFloat32,  // Nothing is rounded below fp32.
};

// Returns the type of the rows in the KV cache and between ranks.
constexpr DType StorageType(Precision precision) {
  return precision == Precision::kAuto ? DType::kBF16 : DType::kF32;
}

// The parameters of an RMSNorm or a LayerNorm.
struct NormWeights {
  Tensor gain;
  float epsilon = 0;
  Tensor bias;  // If not empty, the norm is a LayerNorm: the mean is subtracted first.
};

// An allocation of device memory, freed when its last copy is destroyed.
struct [[nodiscard]] DeviceMemory {
  DeviceBytes bytes;
  std::shared_ptr<const void> owner;
};

class Accelerator;

// The interface of a compute back end, CPU or GPU. Operations take effect in the order of the calls.
//
// Every implementation keeps one rule: the bits of an output row depend on that row's inputs alone, never
// on the other rows of the call, on their number, or on the number of threads.
//
// Tensors are fp32 unless a comment says "or BF16".
class Device {
 public:
  virtual ~Device() = default;

  // Returns the name of the kernels in use, such as "avx2".
  virtual std::string_view kernels() const = 0;
  // Returns this device as an Accelerator, or null if its memory is the host's.
  virtual Accelerator* accelerator() { return nullptr; }
  // Returns the bytes for the host to read and write, or nothing if they are an accelerator's.
  std::span<std::byte> InHostMemory(DeviceBytes bytes) {
    return accelerator() == nullptr ? std::span(bytes.address(), bytes.size()) : std::span<std::byte>();
  }

  // Allocates zeroed memory. Safe to call from any thread.
  virtual DeviceMemory Allocate(std::int64_t bytes) = 0;

  // Calls `lay_out` on a counting arena, and then on new memory of the size that it took.
  DeviceMemory LayOut(FunctionRef<void(Arena&)> lay_out) {
    Arena counter;
    lay_out(counter);
    DeviceMemory memory = Allocate(counter.used());
    Arena arena(memory.bytes);
    lay_out(arena);
    return memory;
  }

  // Copies from the host. Unlike the other operations, Upload is safe to call from several threads, for
  // different targets.
  template <class T>
  void Upload(const T* host, DeviceSpan<T> target) {
    CopyIn(host, target.size() * sizeof(T), target.address());
  }
  template <class T>
  void Download(DeviceSpan<T> source, T* host) {
    CopyOut(source.address(), source.size() * sizeof(T), host);
  }
  // Upload and Download for contiguous tensors: there must be no gap between rows.
  void Upload(const float* host, Tensor target) { Upload(host, Flat(target)); }
  void Download(Tensor source, float* host) { Download(Flat(source), host); }

  // Row-wise operations.

  // out = scale * table[tokens - first_token], or zeros for a token that the table lacks.
  virtual void Embed(const Matrix& table, int first_token, DeviceInts tokens, float scale, Tensor out) = 0;
  // Copies and converts. One of `source` and `target` must be fp32; the other may have any float or scaled
  // type.
  virtual void Copy(Tensor source, Tensor target) = 0;
  virtual void GatherRows(Tensor source, DeviceInts rows, Tensor target) = 0;
  virtual void Clamp(Tensor x, float limit) = 0;
  // x[r] *= sigmoid(logits[r])
  virtual void GateRows(Tensor logits, Tensor x) = 0;
  // x = f(x)
  virtual void Apply(const Pointwise& f, Tensor x) = 0;
  // x *= f(gates), value by value.
  virtual void Gate(const Pointwise& f, Tensor gates, Tensor x) = 0;
  // sum += scale * x. `x` may be BF16.
  virtual void Add(Tensor x, float scale, Tensor sum) = 0;
  // Applies the norm to each head of each row. `out` may be `x`.
  virtual void Normalize(Tensor x, const NormWeights& norm, Tensor out) = 0;
  // residual += delta_scale * delta, then out = Normalize(residual). `out` may be `delta`.
  virtual void AddAndNormalize(Tensor residual, Tensor delta, float delta_scale, const NormWeights& norm,
                               Tensor out) = 0;

  // Matrix products.

  virtual void Linear(Tensor x, const Matrix& weights, Tensor out) = 0;
  // Multiplies head h of `x` by weights[h].
  virtual void LinearPerHead(Tensor x, DeviceSpan<Matrix> weights, Tensor out) = 0;
  // Runs one FFN on every row. An FFN of zero width gives zeros. `x` may be BF16.
  virtual void DenseFfn(Tensor x, const Ffn& ffn, Tensor out) = 0;
  // Runs all of a layer's experts at once, as grouped GEMMs. The inputs may have any type that Copy takes,
  // and the output may be BF16. `dense`, such as the shared experts, runs along with them.
  virtual void GroupedFfn(std::span<const Tensor> inputs, const RowGroups& groups, DeviceSpan<Ffn> ffns,
                          Tensor out, const DenseRows& dense) = 0;

  // Attention.

  // angles[t] = scale * [cos(positions[t] * frequencies), sin(positions[t] * frequencies)]
  virtual void RopeAngles(DeviceInts positions, Tensor frequencies, float scale, Tensor angles) = 0;
  // Applies RoPE in place to the first angles.cols() columns of every head of `x`.
  virtual void Rope(Tensor angles, RopeStyle style, Tensor x) = 0;
  // Writes x[t] into the cache rows of slots[t], from column `first_col` on.
  virtual void StoreInCache(Tensor x, DeviceInts slots, const KvCache& cache, int first_col) = 0;
  // Computes attention over the KV cache. Consecutive query heads share a KV head. Writes only the segments'
  // rows of `out`.
  virtual void PagedAttention(Tensor queries, const AttentionArgs& args, Tensor out) = 0;
  // Computes attention over an MLA cache, whose latents are first expanded to a key and a value per head.
  // It takes no window, selection or compressed cache. Writes only the segments' rows of `out`.
  virtual void ExpandedAttention(Tensor queries, const AttentionArgs& args, const LatentExpansion& expansion,
                                 Tensor out) = 0;
  // Selects, for each row of the segments, the entries with the highest index scores among those that it
  // sees, and lists them in ascending order. Ties go to the lower entry.
  virtual void SelectPositions(const IndexQueries& queries, const AttentionArgs& args,
                               const Selection& out) = 0;

  // Recurrent operations. Each writes only the segments' rows of `out`.

  // out = silu(convolution(x)). `out` must not be `x`.
  virtual void Convolve(Tensor x, const Convolution& convolution, const StateArgs& state, Tensor out) = 0;
  // Turns logits into decays, in place.
  virtual void Decays(const DecayWeights& weights, Tensor logits) = 0;
  virtual void DeltaRule(const DeltaInputs& in, const StateArgs& state, Tensor out) = 0;
  // Adds the rows to their groups, and writes the entry of each group that ends into the compressed cache.
  // `logits` may be empty, if the pooling has no bias.
  virtual void StorePooled(Tensor values, Tensor logits, const Pooling& pooling, const StateArgs& state,
                           DeviceInts pages, const KvCache& cache) = 0;

  // Residual streams.

  // Turns mHC's logits into its weights, in place. The logits are of the streams as they are: the division by
  // their root mean square happens here.
  virtual void WeighStreams(Tensor streams, const HyperWeights& weights, Tensor logits) = 0;
  // out = the sum of weights[i] * streams[i]. A stream has one weight, or one for each column.
  virtual void MergeStreams(Tensor streams, Tensor weights, Tensor out) = 0;
  // streams[j] = weights[j] * x + the sum of mix[i][j] * streams[i]. An empty `mix` is the identity.
  virtual void WriteStreams(Tensor x, Tensor weights, Tensor mix, Tensor streams) = 0;
  // out[i] = sign(s) * sqrt(max(|s|, 1e-6)), where s = keys[i] . streams[i] / sqrt(columns).
  virtual void ScoreStreams(Tensor keys, Tensor streams, Tensor out) = 0;

  // Experts.

  // Chooses each token's top-k experts and their weights. Ties go to the lower index.
  virtual void Route(Tensor logits, const RouterConfig& config, const RouterTables& tables,
                     const Routing& out) = 0;
  // Replaces the experts that Route chose.
  virtual void ForceRouting(ForcedRouting kind, int experts, const Routing& routing) = 0;
  // Adds to counts[expert] the number of tokens routed to that expert.
  virtual void CountTokens(const Routing& routing, DeviceInts counts) = 0;
  // Fills the message's offsets and assignments. For each (token, slot, slice), in that order, `places`
  // records which rank will answer, and at which of its rows for this rank. An expert or a rank of -1 is left
  // out, here and in Combine.
  virtual void PlanDispatch(const Routing& routing, const ShardRoutes& routes,
                            const ExchangeContext& exchange, const DispatchMessage& message,
                            DeviceSpan<RowRef> places) = 0;
  // Sorts the rows that all ranks dispatched to this one by shard. `local_index` maps a shard to its index
  // among this rank's, or to -1. A message with a bad index is noted in the exchange's report, and leaves all
  // groups empty. Within a shard the rows come in any order.
  virtual void GroupByExpert(std::span<const DispatchMessage> messages, DeviceInts local_index,
                             const ExchangeContext& exchange, const ExpertGroups& out) = 0;
  // out = (sum over slots, then slices, of weight * result row) + addend. `results` has each rank's rows for
  // this one. `addend` may be empty or `out`.
  virtual void Combine(std::span<const Tensor> results, DeviceSpan<RowRef> places, Tensor weights, int slices,
                       Tensor addend, Tensor out) = 0;

 protected:
  virtual void CopyIn(const void* host, std::int64_t bytes, void* target) = 0;
  virtual void CopyOut(const void* source, std::int64_t bytes, void* host) = 0;

 private:
  static DeviceSpan<float> Flat(Tensor tensor) {
    return {tensor.address<float>(), std::int64_t{tensor.rows()} * tensor.heads() * tensor.cols()};
  }
};

}  // namespace moiety
