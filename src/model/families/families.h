#pragma once

#include "checkpoint/config_reader.h"
#include "model/model_config.h"

// A family turns its config.json into a ModelConfig. model_config.cpp maps each model_type to one.

namespace moiety {

ModelConfig ReadDeepSeekV2(const ConfigReader& config);
ModelConfig ReadDeepSeekV3(const ConfigReader& config);
ModelConfig ReadGraniteMoe(const ConfigReader& config);
ModelConfig ReadMixtral(const ConfigReader& config);

// What the families share.

// Far above any published model, and low enough that products of them fit their types.
inline constexpr IntRange kWidths{1, 1 << 17};
inline constexpr IntRange kHeadCounts{1, 1024};
inline constexpr IntRange kHeadWidths{1, 4096};

// The settings that every decoder has, and `router` in each layer.
ModelConfig ReadDecoder(const ConfigReader& config, const RouterConfig& router, double default_epsilon);
GqaConfig ReadGqa(const ConfigReader& config, int hidden);

}  // namespace moiety
