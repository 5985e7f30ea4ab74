#pragma once

#include <array>

#include "base/function_ref.h"
#include "checkpoint/config_reader.h"
#include "model/model_config.h"

// The model families. Each turns its config.json into a ModelConfig, and model_config.cpp maps each
// model_type to one.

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

// Bounds on a config's sizes: far above any published model's, and low enough that their products fit.
inline constexpr IntRange kWidths{1, 1 << 17};
inline constexpr IntRange kHeadCounts{1, 1024};
inline constexpr IntRange kHeadWidths{1, 4096};
inline constexpr int kMaxPositions = 1 << 30;
inline constexpr IntRange kWindows{0, kMaxPositions};

using LayerTest = FunctionRef<bool(int layer)>;

// Reads the settings that every decoder has, and gives every layer experts, with `router`.
ModelConfig ReadDecoder(const ConfigReader& config, const RouterConfig& router, double default_epsilon);
Scoring ReadScoring(const ConfigReader& config, std::string_view fallback);
// Reads the routed experts' width, and the total width of the `n_shared_experts` shared ones.
void ReadSharedExperts(const ConfigReader& config, int default_count, MoeConfig& moe);
// Makes the layers that fail `has_experts` dense. The config's `mlp_layer_types` overrules that test.
void KeepExpertsWhere(const ConfigReader& config, LayerTest has_experts, ModelConfig& model);

GqaConfig ReadGqa(const ConfigReader& config, const ModelConfig& model);
// Gives a sliding window to the layers that pass `slides`. The config's `layer_types` overrules that test.
void ReadWindows(const ConfigReader& config, int window, LayerTest slides, GqaConfig& gqa);

// Returns, by layer, whether the list at `key` names the second of `kinds`. Without the list, `fallback`
// decides.
std::vector<bool> ReadLayerKinds(const ConfigReader& config, std::string_view key,
                                 std::array<std::string_view, 2> kinds, int layers, LayerTest fallback);

}  // namespace moiety
