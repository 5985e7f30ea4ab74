// The table of model types, and what is read alike for all of them.

#include <algorithm>
#include <array>
#include <limits>

#include "base/error.h"
#include "base/random.h"
#include "checkpoint/config_overrides.h"
#include "model/families/families.h"

namespace moiety {
namespace {

// A supported `model_type`, and the function that reads its config.
struct Family {
  std::string_view model_type;
  ModelConfig (*read)(const ConfigReader&);
  bool is_multimodal = false;  // The text model is in `text_config`. The other towers are never read.
};

constexpr std::array kFamilies = {
    Family{"deepseek_v2", ReadDeepSeekV2},
    Family{"deepseek_v3", ReadDeepSeekV3},
    Family{"deepseek_v32", ReadDeepSeekV32},
    Family{"deepseek_v4", ReadDeepSeekV4},
    Family{"gemma4", ReadGemma4, true},
    Family{"gemma4_text", ReadGemma4},
    Family{"glm4_moe", ReadGlm4Moe},
    Family{"glm4_moe_lite", ReadGlm4MoeLite},
    Family{"glm5_next", ReadGlm5Next, true},
    Family{"glm5_next_text", ReadGlm5Next},
    Family{"glm_moe_dsa", ReadGlmMoeDsa},
    Family{"gpt_oss", ReadGptOss},
    Family{"granitemoe", ReadGraniteMoe},
    Family{"kimi_k2", ReadDeepSeekV3},
    Family{"kimi_k25", ReadKimiK25, true},
    Family{"kimi_linear", ReadKimiLinear},
    Family{"minimax_m2", ReadMiniMaxM2},
    Family{"mixtral", ReadMixtral},
    Family{"olmoe", ReadOlmoe},
    Family{"qwen2_moe", ReadQwen2Moe},
    Family{"qwen3_5_moe", ReadQwen35Moe, true},
    Family{"qwen3_5_moe_text", ReadQwen35Moe},
    Family{"qwen3_moe", ReadQwen3Moe},
    Family{"qwen3_next", ReadQwen3Next},
    Family{"qwen4_exp", ReadQwen4, true},
    Family{"qwen4_exp_text", ReadQwen4},
    Family{"qwen4_moe", ReadQwen4, true},
    Family{"qwen4_moe_text", ReadQwen4},
};

const Family& FindFamily(const ConfigReader& config) {
  const auto mentions_experts = [](const std::string& key) {
    return key.find("expert") != std::string::npos;
  };
  const ConfigReader text = config.Object("text_config").value_or(config);
  if (config.Has("model_type") && text.Has("intermediate_size") &&
      std::ranges::none_of(text.Keys(), mentions_experts)) {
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

// Adds what a folder's settings say about how it stores the model, and its end tokens.
void AddFolderSettings(const std::filesystem::path& folder, const ConfigReader& config, ModelConfig& model) {
  // A text model that has been saved by itself may keep a wrapper's prefix too.
  Storage& storage = model.storage;
  storage.renamings.insert(storage.renamings.end(),
                           {{"^language_model.", ""}, {"^model.language_model.", "model."}});
  std::vector<ConfigReader> configs = {config};
  if (const std::optional<ConfigReader> text = config.Object("text_config")) configs.push_back(*text);
  storage.quantization = QuantScheme::Read(folder, configs);
  storage.quantization.AddSpellings([&](const std::string& name) { return storage.UsualName(name); });
  for (const ConfigReader& each : configs) {
    const std::string_view dtype = each.Spelling({"dtype", "torch_dtype"});
    if (each.Has(dtype) && each.String(dtype) == "float32") model.storage.floats = DType::kF32;
    AddEndTokens(each, model);
  }
  if (const auto generation = folder / "generation_config.json"; HasEntry(generation)) {
    AddEndTokens(ConfigReader(generation), model);
  }
}

ModelConfig ReadFolder(const ModelFiles& files, std::string_view overrides) {
  const ConfigReader config =
      overrides.empty() ? files.Settings() : OverriddenConfig(files.settings_path(), overrides);
  ModelConfig model = ReadFamily(config);
  AddFolderSettings(files.path(), config, model);
  return model;
}

}  // namespace

ModelConfig ReadFamily(const ConfigReader& config) {
  const Family& family = FindFamily(config);
  const std::optional<ConfigReader> text = config.Object("text_config");
  if (family.is_multimodal && !text) config.Reject("text_config", "it must describe the text model");
  ModelConfig model = family.read(family.is_multimodal ? text.value_or(config) : config);
  model.type = family.model_type;
  model.tied_embeddings = config.Bool("tie_word_embeddings", model.tied_embeddings);
  // Publishers' recipes for a longer context add the scaling, and leave max_position_embeddings as it was.
  for (const RopeConfig& rope : model.ropes)
    model.max_positions =
        static_cast<int>(std::clamp<double>(rope.scaled_positions, model.max_positions, kMaxPositions));
  return model;
}

ModelConfig ReadModelConfig(const std::filesystem::path& path, std::string_view overrides) {
  const std::unique_ptr<ModelFiles> files = ModelFiles::Open(path);
  const std::uint64_t identity = files->SettingsIdentity();
  const bool is_gguf = files->format() == ModelFiles::Format::kGguf;
  if (is_gguf && !overrides.empty())
    Fail<InvalidArgumentError>("hf_overrides changes config.json, which a GGUF model does not have");
  ModelConfig model = is_gguf ? ReadGguf(*files) : ReadFolder(*files, overrides);
  model.storage.settings_identity = Mix(identity) + Digest(overrides);
  return model;
}

}  // namespace moiety
