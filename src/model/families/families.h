#pragma once

#include <array>

#include "base/function_ref.h"
#include "checkpoint/config_reader.h"
#include "model/model_config.h"

// A family turns its config.json into a ModelConfig. model_config.cpp maps each model_type to one.

namespace moiety {

ModelConfig ReadDeepSeekV2(const ConfigReader& config);
ModelConfig ReadDeepSeekV3(const ConfigReader& config);
ModelConfig ReadDeepSeekV32(const ConfigReader& config);
ModelConfig ReadDeepSeekV4(const ConfigReader& config);
ModelConfig ReadGlm4Moe(const ConfigReader& config);
ModelConfig ReadGptOss(const ConfigReader& config);
ModelConfig ReadGraniteMoe(const ConfigReader& config);
ModelConfig ReadKimiK25(const ConfigReader& config);
ModelConfig ReadMixtral(const ConfigReader& config);
ModelConfig ReadOlmoe(const ConfigReader& config);
ModelConfig ReadQwen2Moe(const ConfigReader& config);
ModelConfig ReadQwen3Moe(const ConfigReader& config);

// What the families share.

// Far above any published model, and low enough that products of them fit their types.
inline constexpr IntRange kWidths{1, 1 << 17};
inline constexpr IntRange kHeadCounts{1, 1024};
inline constexpr IntRange kHeadWidths{1, 4096};
inline constexpr IntRange kWindows{0, 1 << 30};

using LayerTest = FunctionRef<bool(int layer)>;

// The settings that every decoder has, and `router` in each layer.
ModelConfig ReadDecoder(const ConfigReader& config, const RouterConfig& router, double default_epsilon);
Scoring ReadScoring(const ConfigReader& config, std::string_view fallback);
// The experts' width, and that of `n_shared_experts` more.
void ReadSharedExperts(const ConfigReader& config, int default_count, MoeConfig& moe);
// Makes the other layers dense. `mlp_layer_types` overrules the test.
void KeepExpertsWhere(const ConfigReader& config, LayerTest has_experts, ModelConfig& model);

GqaConfig ReadGqa(const ConfigReader& config, const ModelConfig& model);
// `layer_types` overrules the test.
void ReadWindows(const ConfigReader& config, int window, LayerTest slides, GqaConfig& gqa);

// By layer, whether a list of kinds has the second of the two. Without the list, `fallback` says.
std::vector<bool> ReadLayerKinds(const ConfigReader& config, std::string_view key,
                                 std::array<std::string_view, 2> kinds, int layers, LayerTest fallback);

}  // namespace moiety
