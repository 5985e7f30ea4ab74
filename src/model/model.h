#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ep/exchange.h"
#include "model/batch.h"
#include "model/limits.h"
#include "model/weights.h"

namespace moiety {

// The memory that a step works in.
struct Workspace {
  Workspace() = default;
  Workspace(const ModelConfig& config, const ModelWeights& weights, const ModelLimits& limits, Arena& arena);

  DeviceInts tokens;
  DeviceInts positions;
  DeviceInts slots;
  DeviceInts pages;
  DeviceInts output_rows;
  DeviceSpan<AttentionSegment> segments;
  Tensor frequencies;
  Tensor angles;
  Tensor residual;
  Tensor normed;
  Tensor delta;
  Tensor logits;
  DeviceBytes scratch;
};

// Runs one rank's weights over batches, and owns its KV cache.
class Model {
 public:
  Model(const ModelConfig& config, ModelWeights weights, const ModelLimits& limits, DType cache_type,
        Device& device, Exchange& exchange);

  // All ranks call this together; a rank with no chunks still serves its experts.
  Status Forward(std::span<const Chunk> chunks);

  // The last Forward's outputs are numbered by chunk, then by position. This computes the logits of up to
  // `max_sequences` of them into host memory.
  void Logits(int first_output, int count, float* host);

 private:
  AttentionBatch UploadBatch();
  // Drops the rows that nobody wants logits for.
  void KeepOutputs(Tensor& residual, Tensor& normed, Tensor& delta);

  const ModelConfig& config_;
  ModelWeights weights_;
  Device& device_;
  Exchange& exchange_;
  Workspace work_;
  std::vector<Tensor> caches_;
  Batch batch_;
  Tensor outputs_;
};

}  // namespace moiety
