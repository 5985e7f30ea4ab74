#pragma once

#include <array>

#include "ep/communicator.h"
#include "model/limits.h"
#include "model/weights.h"

namespace moiety {

// The activation buffers of a step, apart from the outboxes.
struct Workspace {
  // The buffers of one micro-batch.
  struct MicroBatch {
    StagedArray<TokenId> tokens;
    StagedArray<std::int32_t> positions;
    StagedArray<std::int32_t> kept_rows;
    BatchCache cache;
    std::vector<Tensor> angles;  // By RoPE.
    DeviceInts selection;
    DeviceBytes scratch;
    // For the rows that this rank owns: the residual, a sublayer's output, and in a layer that has both
    // experts and a dense FFN, the latter's.
    Tensor residual;
    Tensor residual_weights;
    Tensor output;
    Tensor dense_output;
    // For those among them that need logits.
    Tensor kept_residual;
    Tensor kept_output;
  };

  Workspace() = default;
  Workspace(const ModelConfig& config, const ModelWeights& weights, const ModelLimits& limits,
            const CacheLayout& cache, Arena& arena);

  std::vector<Tensor> frequencies;  // By RoPE.
  DeviceInts expert_load;           // Routed tokens, by layer of the stage, then by expert.
  std::array<MicroBatch, kMaxMicroBatches> micro_batches;
  Tensor outputs;  // The normalised rows that go into the LM head.
  // With an MTP head: the hidden states that its next pass takes, and which of them this rank's rows take.
  Tensor mtp_hidden;
  StagedArray<std::int32_t> mtp_rows;
};

}  // namespace moiety
