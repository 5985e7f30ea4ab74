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
    DeviceInts tokens;
    DeviceInts positions;
    DeviceInts slots;
    DeviceInts pages;
    DeviceInts kept_rows;
    DeviceSpan<AttentionSegment> segments;
    Tensor angles;
    DeviceBytes scratch;
    // The residual stream of the rows that this rank owns, and of those among them that need logits.
    Tensor residual;
    Tensor delta;
    Tensor kept_residual;
    Tensor kept_delta;
  };

  Workspace() = default;
  Workspace(const ModelConfig& config, const ModelWeights& weights, const ModelLimits& limits, Arena& arena);

  Tensor frequencies;      // RoPE's frequencies.
  DeviceInts expert_load;  // Routed tokens, by layer of the stage, then by expert.
  std::array<MicroBatch, kMaxMicroBatches> micro_batches;
  Tensor outputs;  // The normalised rows that go into the LM head.
};

}  // namespace moiety
