#pragma once

#include <array>

#include "ep/communicator.h"
#include "model/limits.h"
#include "model/weights.h"

namespace moiety {

// The memory that a step works in, apart from the outboxes.
struct Workspace {
  struct MicroBatch {
    DeviceInts tokens;
    DeviceInts positions;
    DeviceInts slots;
    DeviceInts pages;
    DeviceInts kept_rows;
    DeviceSpan<AttentionSegment> segments;
    Tensor angles;
    DeviceBytes scratch;
    // For the rows that this rank owns.
    Tensor residual;
    Tensor delta;
    Tensor kept_residual;
    Tensor kept_delta;
  };

  Workspace() = default;
  Workspace(const ModelConfig& config, const ModelWeights& weights, const ModelLimits& limits, Arena& arena);

  Tensor frequencies;
  DeviceInts expert_load;
  std::array<MicroBatch, kMaxMicroBatches> micro_batches;
  Tensor outputs;
};

}  // namespace moiety
