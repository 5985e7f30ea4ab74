#pragma once

#include <array>
#include <span>
#include <vector>

#include "base/coroutine.h"
#include "model/batch.h"
#include "model/connections.h"
#include "model/workspace.h"

namespace moiety {

// One rank's share of a model, with its KV cache and its forward pass.
//
// Within a tensor group, each row has one owner, which keeps its residual stream, normalises it and sends it
// to the experts. Attention and the dense FFNs all-gather the rows, and reduce-scatter their partial sums.
class Model {
 public:
  Model(const ModelConfig& config, ModelWeights weights, const ModelLimits& limits, DType cache_type,
        Device& device, Timeline& timeline);

  // Runs the stage's layers. All ranks of a stage call this together, with the same number of micro-batches;
  // a rank with no chunks still serves its experts. Stops early if the links' status turns bad.
  void Forward(std::span<const Chunk> chunks, int micro_batches, Connections& links);

  // The chunk of each position of the last Forward that needs logits. Empty except on the last stage.
  const std::vector<int>& output_chunks() const { return output_chunks_; }
  // Computes this rank's logit columns for up to `max_sequences` outputs, for the tensor group to gather.
  Tensor Logits(int first_output, int count, AllReduce& tensor);

  // Returns how many tokens this rank has routed since the last call, by layer of the stage, then by expert.
  std::vector<std::int32_t> TakeExpertLoad();

 private:
  // The state of one micro-batch's forward pass.
  struct Pass {
    const Workspace::MicroBatch* memory = nullptr;
    Connections* links = nullptr;
    Batch batch;
    AttentionBatch attention;
    OwnedRows rows;
    // The residual stream of this rank's own rows is residual + residual_scale * delta. `delta` is the latest
    // block's output, and is unset before the first block.
    Tensor residual;
    std::optional<Tensor> delta;
  };

  Coroutine Run(Pass& pass, bool alone);
  void Begin(Pass& pass);
  void Embed(Pass& pass);
  void Attend(Pass& pass, int layer);
  // Runs this rank's slice of a dense FFN and sends its partial sums. FinishReduceScatter completes the
  // reduce-scatter.
  void StartFfn(Pass& pass, const Ffn& ffn, Activity activity);
  Routing Dispatch(Pass& pass, int layer, const MoeLayer& moe, Tensor x);
  void Combine(Pass& pass, const MoeLayer& moe, Tensor x, const Routing& routing);
  void End(Pass& pass);

  // Adds the last block's result to the residual stream, and returns this rank's own rows, normalised.
  Tensor Normalize(Pass& pass, const NormWeights& norm);
  void FinishReduceScatter(Pass& pass);
  // Drops the rows that need no logits.
  void KeepOutputs(Pass& pass);

  const ModelConfig& config_;
  ModelWeights weights_;
  Device& device_;
  Timeline& timeline_;
  Workspace work_;
  std::vector<Tensor> caches_;
  DeviceMemory work_memory_;
  DeviceMemory cache_memory_;

  std::array<Pass, kMaxMicroBatches> passes_;
  std::vector<std::int32_t> kept_rows_;
  std::vector<int> output_chunks_;
  std::uint64_t routed_rows_ = 0;
};

// Runs an expert-only rank's step, in place of Model::Forward.
void ServeExperts(Range layers, int micro_batches, Connections& links);

}  // namespace moiety
