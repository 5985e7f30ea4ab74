#pragma once

#include <array>
#include <span>
#include <vector>

#include "base/coroutine.h"
#include "model/batch.h"
#include "model/connections.h"
#include "model/workspace.h"

namespace moiety {

// One rank's share of a model, with its cache and its forward pass.
//
// Within a tensor group, each row has one owner, which keeps its residual stream, normalises it and sends it
// to the experts. Mixers and dense FFNs all-gather the rows, and reduce-scatter their partial sums.
class Model {
 public:
  Model(const ModelConfig& config, ModelWeights weights, const ModelLimits& limits, const CacheLayout& cache,
        DType cache_type, Device& device, Timeline& timeline);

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
    Workspace::MicroBatch* memory = nullptr;
    Connections* links = nullptr;
    Batch batch;
    OwnedRows rows;
    // The residual of this rank's own rows, and their tokens.
    Residual residual;
    std::vector<TokenId> own_tokens;
  };

  Coroutine Run(Pass& pass, bool alone);
  void Begin(Pass& pass);
  void Embed(Pass& pass);
  void AddNgrams(Pass& pass, NgramEmbedding& ngrams);
  void Mix(Pass& pass, int index, const DecoderLayer& layer);
  // Runs this rank's slice of the layer's side FFN and sends its partial sums, for FinishReduceScatter.
  void StartFfn(Pass& pass, const DecoderLayer& layer);
  Routing Dispatch(Pass& pass, int index, const MoeLayer& moe, Tensor x);
  // Returns the feed-forward block's output.
  Tensor Combine(Pass& pass, const DecoderLayer& layer, Tensor x, const Routing& routing);
  void End(Pass& pass);

  // Returns a sublayer's input for this rank's own rows, ready to be all-gathered.
  Tensor Read(Pass& pass, const ResidualLink& link);
  void Write(Pass& pass, const ResidualLink& link, Tensor output);
  std::optional<Timeline::Scope> TimeStreams();
  // Drops the rows that need no logits.
  void KeepOutputs(Pass& pass);

  const ModelConfig& config_;
  ModelWeights weights_;
  Device& device_;
  Timeline& timeline_;
  Workspace work_;
  DeviceMemory work_memory_;
  CachePool cache_;

  std::array<Pass, kMaxMicroBatches> passes_;
  std::vector<int> output_chunks_;
  std::uint64_t routed_rows_ = 0;
};

// Runs an expert-only rank's step, in place of Model::Forward.
void ServeExperts(Range layers, int micro_batches, Connections& links);

}  // namespace moiety
