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
#include "ops/routing.h"

namespace moiety {

enum class Precision {
  kAuto,     // BF16 in the cache and on the wire; activations are rounded as InputRounding allows.
  kFloat32,  // Nothing is rounded below fp32.
};

// The type of the rows in the KV cache and between ranks.
constexpr DType StorageType(Precision precision) {
  return precision == Precision::kAuto ? DType::kBF16 : DType::kF32;
}

struct NormWeights {
  Tensor gain;
  float epsilon = 0;
  Tensor bias;  // With one, it is a LayerNorm: the mean is taken out first.
};

// Frees its bytes when the last copy goes.
struct [[nodiscard]] DeviceMemory {
  DeviceBytes bytes;
  std::shared_ptr<const void> owner;
};

class Accelerator;

// What a device can compute. Operations take effect in the order of the calls.
//
// Every implementation keeps one rule: the bits of an output row depend on that row's inputs alone, never
// on the other rows of the call, on their number, or on the number of threads.
//
// Tensors are fp32 unless a comment says "or BF16".
class Device {
 public:
  virtual ~Device() = default;

  // The kernels in use, such as "avx2".
  virtual std::string_view kernels() const = 0;
  // Null if its memory is the host's.
  virtual Accelerator* accelerator() { return nullptr; }

  // Zeroed memory. Safe to call from any thread.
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

  // Unlike the other operations, safe to call from several threads, for different targets.
  template <class T>
  void Upload(const T* host, DeviceSpan<T> target) {
    CopyIn(host, target.size() * sizeof(T), target.address());
  }
  template <class T>
  void Download(DeviceSpan<T> source, T* host) {
    CopyOut(source.address(), source.size() * sizeof(T), host);
  }
  // For tensors whose rows follow each other without a gap.
  void Upload(const float* host, Tensor target) { Upload(host, Flat(target)); }
  void Download(Tensor source, float* host) { Download(Flat(source), host); }

  // Row by row.

  // out = scale * table[tokens - first_token], or zeros for a token that the table lacks.
  virtual void Embed(const Matrix& table, int first_token, DeviceInts tokens, float scale, Tensor out) = 0;
  // One of the two may have any of the float and scaled types.
  virtual void Copy(Tensor source, Tensor target) = 0;
  virtual void GatherRows(Tensor source, DeviceInts rows, Tensor target) = 0;
  virtual void Clamp(Tensor x, float limit) = 0;
  // x[r] *= sigmoid(logits[r])
  virtual void GateRows(Tensor logits, Tensor x) = 0;
  // sum += scale * x, which may be BF16.
  virtual void Add(Tensor x, float scale, Tensor sum) = 0;
  // Of each head. `out` may be `x`.
  virtual void Normalize(Tensor x, const NormWeights& norm, Tensor out) = 0;
  // residual += delta_scale * delta, then out = Normalize(residual). `out` may be `delta`.
  virtual void AddAndNormalize(Tensor residual, Tensor delta, float delta_scale, const NormWeights& norm,
                               Tensor out) = 0;

  // Matrix products.

  virtual void Linear(Tensor x, const Matrix& weights, Tensor out) = 0;
  // Head h of `x` goes through weights[h].
  virtual void LinearPerHead(Tensor x, DeviceSpan<Matrix> weights, Tensor out) = 0;
  // An FFN of no width gives zeros. `x` may be BF16.
  virtual void DenseFfn(Tensor x, const Ffn& ffn, Tensor out) = 0;
  // All of a layer's experts at once. The inputs may have any type that Copy takes, and the output may be
  // BF16.
  virtual void GroupedFfn(std::span<const Tensor> inputs, const RowGroups& groups, DeviceSpan<Ffn> ffns,
                          Tensor out) = 0;

  // Attention.

  // angles[t] = scale * [cos(positions[t] * frequencies), sin(positions[t] * frequencies)]
  virtual void RopeAngles(DeviceInts positions, Tensor frequencies, float scale, Tensor angles) = 0;
  // Rotates the start of every head of `x` in place, as far as the angles reach.
  virtual void Rope(Tensor angles, RopeStyle style, Tensor x) = 0;
  // Writes x[t] into the cache rows of slots[t], from column `first_col` on.
  virtual void StoreInCache(Tensor x, DeviceInts slots, const KvCache& cache, int first_col) = 0;
  // Consecutive query heads share a cache head. Writes only the segments' rows of `out`.
  virtual void PagedAttention(Tensor queries, const AttentionArgs& args, Tensor out) = 0;
  // The same over an MLA cache, whose latents are first expanded to a key and a value per head.
  virtual void ExpandedAttention(Tensor queries, const AttentionArgs& args, const LatentExpansion& expansion,
                                 Tensor out) = 0;
  // For each row of the segments, the earlier positions with the highest index scores, in ascending order.
  // Ties go to the lower position.
  virtual void SelectPositions(const IndexQueries& queries, const AttentionArgs& args,
                               const Selection& out) = 0;

  // Experts.

  // Ties go to the lower index.
  virtual void Route(Tensor logits, const RouterConfig& config, const RouterTables& tables,
                     const Routing& out) = 0;
  // Replaces the experts that Route chose.
  virtual void ForceRouting(ForcedRouting kind, int experts, const Routing& routing) = 0;
  // counts[expert] += its tokens
  virtual void CountTokens(const Routing& routing, DeviceInts counts) = 0;
  // Fills the message's offsets and assignments. For each (token, slot, slice), in that order, `places`
  // records which rank will answer, and at which of its rows for this rank. An expert or a rank of -1 is left
  // out, here and in Combine.
  virtual void PlanDispatch(const Routing& routing, const ShardRoutes& routes,
                            const ExchangeContext& exchange, const DispatchMessage& message,
                            DeviceSpan<RowRef> places) = 0;
  // Sorts what all ranks ask of this one. `local_index` maps a shard to its place among this rank's, or to
  // -1. A bad message is reported and leaves no work. Within a shard the rows come in any order.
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
