#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "base/topology.h"
#include "checkpoint/weight_loader.h"
#include "ep/exchange.h"
#include "model/limits.h"
#include "model/model_config.h"
#include "moiety/engine.h"

namespace moiety {

struct RankLayout {
  Affinity affinity;
  int threads = 1;
  std::int64_t weight_bytes = 0;
};

// How a model is spread over ranks and memory. The coordinator works it out and every worker gets a copy.
struct Layout {
  std::string model;  // An absolute path.
  Precision precision = Precision::kAuto;
  Quantization quantization = Quantization::kNone;
  std::vector<RankLayout> ranks;
  ModelLimits limits;
  ExchangeShape exchange;
  int max_model_len = 0;
  std::int64_t page_bytes = 0;
};

// Checks every tensor's name, type and shape, and that all ranks fit in `available_memory`. It reads no
// weights. The options have been validated.
Layout PlanLayout(const EngineOptions& options, const ModelConfig& config, std::int64_t available_memory);

// The part of that check which needs only config.json.
void CheckWeightsCanFit(const EngineOptions& options, const ModelConfig& config,
                        std::int64_t available_memory);

}  // namespace moiety
