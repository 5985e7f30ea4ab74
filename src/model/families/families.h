#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/function_ref.h"
#include "checkpoint/config_reader.h"
#include "model/model_config.h"

// The model families. Each turns the config of its text model into a ModelConfig, and registry.cpp maps each
// model_type to one.

namespace moiety {

ModelConfig ReadDeepSeekV2(const ConfigReader& config);
ModelConfig ReadDeepSeekV3(const ConfigReader& config);
ModelConfig ReadDeepSeekV32(const ConfigReader& config);
ModelConfig ReadDeepSeekV4(const ConfigReader& config);
ModelConfig ReadGemma4(const ConfigReader& config);
ModelConfig ReadGlm4Moe(const ConfigReader& config);
ModelConfig ReadGlm4MoeLite(const ConfigReader& config);
ModelConfig ReadGlm5Next(const ConfigReader& config);
ModelConfig ReadGlmMoeDsa(const ConfigReader& config);
ModelConfig ReadGptOss(const ConfigReader& config);
ModelConfig ReadGraniteMoe(const ConfigReader& config);
ModelConfig ReadKimiK25(const ConfigReader& config);
ModelConfig ReadKimiLinear(const ConfigReader& config);
ModelConfig ReadMiniMaxM2(const ConfigReader& config);
ModelConfig ReadMixtral(const ConfigReader& config);
ModelConfig ReadOlmoe(const ConfigReader& config);
ModelConfig ReadQwen2Moe(const ConfigReader& config);
ModelConfig ReadQwen3Moe(const ConfigReader& config);
ModelConfig ReadQwen35Moe(const ConfigReader& config);
ModelConfig ReadQwen3Next(const ConfigReader& config);
ModelConfig ReadQwen4(const ConfigReader& config);

// Reads a config with the family that its model_type names.
ModelConfig ReadFamily(const ConfigReader& config);
// Translates a GGUF file's keys into a config for ReadFamily, and adds how the file stores that model.
ModelConfig ReadGguf(ModelFiles& files);

// What the families share.

// Bounds on a config's sizes: far above any published model's, and low enough that their products fit.
inline constexpr IntRange kWidths{1, 1 << 17};
inline constexpr IntRange kVocabularies{1, 1 << 24};
inline constexpr IntRange kHeadCounts{1, 1024};
inline constexpr IntRange kHeadWidths{1, 4096};
inline constexpr IntRange kDeltaWidths{1, 512};  // Of a head of the delta rule, whose state is their product.
inline constexpr IntRange kTaps{2, Convolution::kMaxTaps};
inline constexpr IntRange kRatios{1, 4096};  // Positions for each entry of a compressed cache.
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
// Makes the first `first_k_dense_replace` layers dense, and any that `moe_layer_freq` skips.
void KeepLeadingLayersDense(const ConfigReader& config, int default_count, ModelConfig& model);

// Gives `mixer` to the layers that pass `test`.
void SetMixers(
    const MixerConfig& mixer, ModelConfig& model, LayerTest test = [](int) { return true; });

// Gives the model an MTP head, whose block has `mixer` and routed experts.
MtpConfig& SetMtpBlock(const MixerConfig& mixer, ModelConfig& model);
// Pairs of a stored and a usual beginning of tensors' names.
using NamePrefixes = std::initializer_list<std::pair<const char*, const char*>>;
// Returns the renamings of an MTP head whose tensors are under `stored`. The usual names are under its
// block's prefix, and differ from the stored ones as `parts` say.
std::vector<Storage::Renaming> MtpRenamings(const ModelConfig& model, const std::string& stored,
                                            NamePrefixes parts);

GqaConfig ReadGqa(const ConfigReader& config, const ModelConfig& model);
// Gives every layer `gqa`, with a sliding window where it passes `slides`. The config's `layer_types`
// overrules that test.
void SetWindowedMixers(const ConfigReader& config, GqaConfig gqa, int window, LayerTest slides,
                       ModelConfig& model);
// Reads MLA's sizes. Its scale lacks any gain from RoPE's scaling.
MlaConfig ReadMla(const ConfigReader& config, int least_rope_cols = 1);
// Reads MLA with DeepSeek's RoPE, which becomes the model's.
MlaConfig ReadRotaryMla(const ConfigReader& config, ModelConfig& model);
// Reads an indexer whose queries come from MLA's latent ones.
IndexerConfig ReadIndexer(const ConfigReader& config, int query_latent_cols, int rope_cols);
// Reads Kimi Delta Attention, and accepts the names that transformers gives its tensors.
DeltaConfig ReadKda(const ConfigReader& config, ModelConfig& model);
// Reads mHC, and accepts the names that transformers gives its tensors.
void ReadHyperConnections(const ConfigReader& config, ModelConfig& model);
// Reads a router with sigmoid scores and a correction bias, as DeepSeek-V3's.
RouterConfig ReadSigmoidRouter(const ConfigReader& config, double default_scale);

// Returns, by layer, the index in `kinds` of what the list at `key` names. Without the list, `fallback`
// decides.
std::vector<int> ReadLayerKinds(const ConfigReader& config, std::string_view key,
                                const std::vector<std::string_view>& kinds, int layers,
                                FunctionRef<int(int layer)> fallback);
// Gives `mixer` to the layers that `layer_types` marks as linear attention. Without the list, `fallback`
// picks them.
void SetLinearMixers(const ConfigReader& config, const DeltaConfig& mixer, ModelConfig& model,
                     LayerTest fallback);

}  // namespace moiety
