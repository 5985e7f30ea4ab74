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

  // Runs the MTP head, as Forward runs the layers. A chunk's tokens are those that follow its positions, and
  // each is paired with a hidden state that the pass before left for that chunk, from the first on. Forward
  // leaves one for every position, and Draft one for every output.
  void Draft(std::span<const Chunk> chunks, Connections& links);

  // The chunk of each position of the last pass that needs logits. Empty except on the last stage.
  const std::vector<int>& output_chunks() const { return output_chunks_; }
  // Computes this rank's logit columns for up to `max_logit_rows` outputs, for the tensor group to gather.
  Tensor Logits(int first_output, int count, AllReduce& tensor);

  // Return and replace the contents of some of the cache's blocks, end to end.
  std::string ReadBlocks(std::span<const std::int32_t> blocks) { return cache_.Read(device_, blocks); }
  void WriteBlocks(std::span<const std::int32_t> blocks, std::string_view bytes) {
    cache_.Write(device_, blocks, bytes);
  }

  // Returns how many tokens this rank has routed since the last call, by layer of the stage, then by expert.
  std::vector<std::int32_t> TakeExpertLoad();

 private:
  // The state of one micro-batch's forward pass.
  struct Pass {
    Workspace::MicroBatch* memory = nullptr;
    Connections* links = nullptr;
    Range layers;
    Batch batch;
    OwnedRows rows;
    // The residual of this rank's own rows, and their tokens.
    Residual residual;
    std::vector<TokenId> own_tokens;
  };

  Pass& Prepare(std::span<const Chunk> chunks, Split micro_batch, Range layers, Connections& links);
  Coroutine Run(Pass& pass);
  void Begin(Pass& pass);
  // Returns the embeddings of this rank's own rows.
  Tensor LookUp(Pass& pass, const Matrix& table);
  void Embed(Pass& pass);
  // Begins the MTP head's residual, from its tokens and the hidden states.
  void JoinHidden(Pass& pass, const MtpHead& head);
  void AddNgrams(Pass& pass, NgramEmbedding& ngrams);
  void Mix(Pass& pass, int index, const DecoderLayer& layer);
  // Returns the output of a layer's FFN, if the layer has no experts.
  Tensor RunDenseFfn(Pass& pass, const DecoderLayer& layer);
  Routing Dispatch(Pass& pass, int index, const MoeLayer& moe, Tensor x);
  // Runs this rank's experts, and its slice of the side FFN, whose partial sums it sends for Combine.
  void Serve(Pass& pass, int index, const DecoderLayer& layer, bool has_own_tokens);
  // Returns the feed-forward block's output.
  Tensor Combine(Pass& pass, const DecoderLayer& layer, Tensor x, const Routing& routing);
  void End(Pass& pass);
  // Copies every rank's rows of the residual streams to `all`.
  void GatherStreams(Pass& pass, Tensor all);
  // Whether an MTP head is to get the hidden state of every row of this pass, and not only of its outputs.
  bool keeps_all_rows() const { return weights_.mtp && !is_drafting_; }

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
  bool is_drafting_ = false;        // Whether the last pass was the MTP head's.
  std::vector<int> hidden_chunks_;  // The chunk of each row of Workspace::mtp_hidden.
  std::uint64_t routed_rows_ = 0;
};

// Returns those of a stage's layers that Model::Forward runs: all but an MTP head's.
Range DecoderLayers(const ModelConfig& config, Range stage);

// Runs an expert-only rank's part of a pass, in place of Model::Forward or Model::Draft.
void ServeExperts(Range layers, int micro_batches, Connections& links);

}  // namespace moiety
