#pragma once

#include <array>
#include <span>
#include <vector>

#include "base/coroutine.h"
#include "model/batch.h"
#include "model/connections.h"
#include "model/workspace.h"

namespace moiety {

// Runs one rank's share of a model over batches, and owns its KV cache.
//
// Within a tensor group, each row has one owner, which keeps its residual stream, normalises it and sends it
// to the experts. Attention and the dense FFNs take every row, and give a part of each row's sum.
class Model {
 public:
  Model(const ModelConfig& config, ModelWeights weights, const ModelLimits& limits, DType cache_type,
        Device& device, Timeline& timeline);

  // All ranks of a stage call this together, with the same number of micro-batches; one with no chunks still
  // serves its experts. It stops early if the links' status turns bad.
  void Forward(std::span<const Chunk> chunks, int micro_batches, Connections& links);

  // For each position of the last Forward that needs logits, its chunk. Empty before the last stage.
  const std::vector<int>& output_chunks() const { return output_chunks_; }
  // Computes this rank's columns of up to `max_sequences` of those logits, for the tensor group to collect.
  Tensor Logits(int first_output, int count, AllReduce& tensor);

  // By layer of the stage, then by expert: the tokens that this rank has routed since the last call.
  std::vector<std::int32_t> TakeExpertLoad();

 private:
  // A micro-batch on its way through the layers.
  struct Pass {
    const Workspace::MicroBatch* memory = nullptr;
    Connections* links = nullptr;
    Batch batch;
    AttentionBatch attention;
    OwnedRows rows;
    // Of this rank's own rows. The residual stream is their sum; `delta` is unset before the first block.
    Tensor residual;
    std::optional<Tensor> delta;
  };

  Coroutine Run(Pass& pass, bool alone);
  void Begin(Pass& pass);
  void Embed(Pass& pass);
  void Attend(Pass& pass, int layer);
  // Sends this rank's part of the result. FinishSum completes it.
  void StartFfn(Pass& pass, const Ffn& ffn, Activity activity);
  Routing Dispatch(Pass& pass, int layer, const MoeLayer& moe, Tensor x);
  void Combine(Pass& pass, const MoeLayer& moe, Tensor x, const Routing& routing);
  void End(Pass& pass);

  // Adds the last block's result to the residual stream, and returns this rank's own rows, normalised.
  Tensor Normalize(Pass& pass, const NormWeights& norm);
  void FinishSum(Pass& pass);
  // Drops the rows that nobody wants logits for.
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

// What an expert-only rank does in a step, in place of Model::Forward.
void ServeExperts(Range layers, int micro_batches, Connections& links);

}  // namespace moiety
