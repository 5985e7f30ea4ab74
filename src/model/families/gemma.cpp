// Gemma 4's MoE: sliding and full layers with heads of different widths, norms around every sublayer, and a
// dense FFN beside the experts.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "model/families/families.h"

namespace moiety {
namespace {

RopeConfig ReadGemmaRope(const ConfigReader& config, std::string_view layer_type, int cols) {
  const std::optional<ConfigReader> all = config.Object("rope_parameters");
  const std::optional<ConfigReader> own = all ? all->Object(layer_type) : std::nullopt;
  if (!own) config.Reject("rope_parameters", fmt::format("it must describe {}", layer_type));
  const double theta = ReadTheta(*own, 1e4);
  if (!own->Has("rope_type") || own->String("rope_type") != "proportional")
    return MakeRope(config, own, cols, theta);
  // Proportional RoPE pairs the columns as for a whole head, and turns only the fastest pairs.
  RopeConfig rope = MakeRope(config, std::nullopt, cols, theta);
  const double turned = std::floor(own->Positive("partial_rotary_factor", 1) * cols / 2);
  for (int j = 0; j < cols / 2; ++j)
    rope.frequencies[j] =
        j < turned ? rope.frequencies[j] / static_cast<float>(own->Positive("factor", 1)) : 0;
  return rope;
}

// Returns the attention of a full layer. Published configs have keys for its sizes, and transformers saves
// them for each layer.
GqaConfig ReadFullLayer(const ConfigReader& config, GqaConfig gqa, int layer) {
  gqa.values_are_keys = config.Bool("attention_k_eq_v", false);
  if (config.Has("per_layer_config")) {
    const std::optional<ConfigReader> all = config.Object("per_layer_config");
    const auto is_own = [&](const std::string& key) {
      return key == fmt::format("{:0{}}", layer, key.size());
    };
    const std::vector<std::string> keys = all ? all->Keys() : std::vector<std::string>();
    const auto key = std::ranges::find_if(keys, is_own);
    if (const std::optional<ConfigReader> own = all && key != keys.end() ? all->Object(*key) : std::nullopt) {
      gqa.head_cols = own->Int("head_dim", kHeadWidths, gqa.head_cols);
      gqa.kv_heads = own->Int("num_key_value_heads", kHeadCounts, gqa.kv_heads);
    }
  } else {
    gqa.head_cols = config.Int("global_head_dim", kHeadWidths, 512);
    if (gqa.values_are_keys)
      gqa.kv_heads = config.Int("num_global_key_value_heads", kHeadCounts, gqa.kv_heads);
  }
  if (gqa.heads % gqa.kv_heads != 0 || gqa.head_cols % 2 != 0)
    config.Reject("num_attention_heads", "a full layer's KV heads must divide it, and have an even width");
  return gqa;
}

}  // namespace

ModelConfig ReadGemma4(const ConfigReader& config) {
  if (!config.Bool("enable_moe_block", false))
    config.Reject("enable_moe_block", "moiety runs only models with experts, and this one is dense");
  for (const char* key : {"hidden_size_per_layer_input", "num_kv_shared_layers"}) {
    if (config.Int(key, {0, kWidths.max}, 0) != 0) config.Reject(key, "moiety supports only 0");
  }
  config.Choice("use_bidirectional_attention", {"vision"}, "vision");
  config.Choice("hidden_activation", {"gelu_pytorch_tanh"}, "gelu_pytorch_tanh");
  ModelConfig model = ReadDecoder(config, ReadRouter(config), 1e-6);
  model.tied_embeddings = config.Bool("tie_word_embeddings", true);
  model.embedding_scale = static_cast<float>(std::sqrt(model.hidden));
  model.scales_prompt_embeds = false;
  if (config.Has("final_logit_softcapping")) model.logit_cap = config.Positive("final_logit_softcapping");
  model.residual.kind = ResidualConfig::Kind::kSandwich;

  MoeConfig& moe = model.moe;
  moe.router.renormalize = true;
  moe.width = config.Int("moe_intermediate_size", kWidths);
  moe.activation.function = Activation::Function::kGeluTanh;
  moe.own_norms_epsilon = model.norm_epsilon;
  moe.namings = {{"router.proj.weight", FfnNames::Fused("experts.")},
                 {"router.proj.weight", FfnNames::Projections("experts.{}.")}};  // As quantisers store them.

  GqaConfig sliding = ReadGqa(config, model);
  sliding.has_input_bias = sliding.has_output_bias = config.Bool("attention_bias", false);
  sliding.norm = QueryKeyNorm::kPerHead;
  sliding.normalizes_values = true;
  sliding.scale = 1;
  SetWindowedMixers(
      config, sliding, config.Int("sliding_window", {1, kWindows.max}),
      [](int layer) { return (layer + 1) % 6 != 0; }, model);
  model.ropes = {ReadGemmaRope(config, "sliding_attention", sliding.head_cols)};
  for (int layer = 0; layer < model.layers(); ++layer) {
    LayerSpec& spec = model.specs[layer];
    spec.dense_width = config.Int("intermediate_size", kWidths);
    // The last layer is a full one, whatever `layer_types` says.
    if (std::get<GqaConfig>(spec.mixer).window > 0 && layer + 1 < model.layers()) continue;
    const int cols = spec.mixer.emplace<GqaConfig>(ReadFullLayer(config, sliding, layer)).head_cols;
    if (model.ropes.size() == 1 || model.ropes.back().cols() != cols)
      model.ropes.push_back(ReadGemmaRope(config, "full_attention", cols));
    spec.rope = Count(model.ropes) - 1;
  }
  return model;
}

}  // namespace moiety
