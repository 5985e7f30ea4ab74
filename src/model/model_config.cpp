#include "model/model_config.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/error.h"
#include "model/families/families.h"

namespace moiety {
namespace {

// A supported `model_type`, and the function that reads its config.
struct Family {
  std::string_view model_type;
  ModelConfig (*read)(const ConfigReader&);
};

constexpr std::array kFamilies = {
    Family{"deepseek_v2", ReadDeepSeekV2},
    Family{"deepseek_v3", ReadDeepSeekV3},
    Family{"deepseek_v32", ReadDeepSeekV32},
    Family{"deepseek_v4", ReadDeepSeekV4},
    Family{"glm4_moe", ReadGlm4Moe},
    Family{"gpt_oss", ReadGptOss},
    Family{"granitemoe", ReadGraniteMoe},
    Family{"kimi_k2", ReadDeepSeekV3},
    Family{"kimi_k25", ReadKimiK25},
    Family{"mixtral", ReadMixtral},
    Family{"olmoe", ReadOlmoe},
    Family{"qwen2_moe", ReadQwen2Moe},
    Family{"qwen3_moe", ReadQwen3Moe},
};

const Family& FindFamily(const ConfigReader& config) {
  const auto mentions_experts = [](const std::string& key) {
    return key.find("expert") != std::string::npos;
  };
  if (config.Has("model_type") && config.Has("intermediate_size") &&
      std::ranges::none_of(config.Keys(), mentions_experts)) {
    config.Reject("model_type", "moiety runs only models with experts, and this one is dense");
  }
  std::vector<std::string_view> types;
  types.reserve(kFamilies.size());
  for (const Family& family : kFamilies) types.push_back(family.model_type);
  return *std::ranges::find(kFamilies, config.Choice("model_type", types), &Family::model_type);
}

void AddEndTokens(const ConfigReader& config, ModelConfig& model) {
  // An id outside the vocabulary is never sampled, so it does no harm.
  for (const int token : config.Ints("eos_token_id", {-1, std::numeric_limits<int>::max()})) {
    model.end_tokens.push_back(token);
  }
}

}  // namespace

ModelConfig ReadModelConfig(const std::filesystem::path& folder) {
  if (std::error_code ignored; !is_directory(folder, ignored))
    Fail<CheckpointError>("{} is not a folder", folder.string());
  const ConfigReader config(folder / "config.json");
  const Family& family = FindFamily(config);
  ModelConfig model = family.read(config);
  model.type = family.model_type;
  // Publishers' recipes for a longer context add the scaling, and leave max_position_embeddings as it was.
  model.max_positions =
      static_cast<int>(std::clamp<double>(model.rope.scaled_positions, model.max_positions, kMaxPositions));
  std::vector<ConfigReader> configs = {config};
  if (const std::optional<ConfigReader> text = config.Object("text_config")) configs.push_back(*text);
  model.storage.quantization = QuantScheme::Read(folder, configs);
  for (const ConfigReader& each : configs) {
    const std::string_view dtype = each.Spelling({"dtype", "torch_dtype"});
    if (each.Has(dtype) && each.String(dtype) == "float32") model.storage.floats = DType::kF32;
    AddEndTokens(each, model);
  }
  if (const auto generation = folder / "generation_config.json"; HasEntry(generation)) {
    AddEndTokens(ConfigReader(generation), model);
  }
  return model;
}

}  // namespace moiety
