// The config readers that several families share.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "model/families/families.h"

namespace moiety {

ModelConfig ReadDecoder(const ConfigReader& config, const RouterConfig& router, double default_epsilon) {
  config.Choice("hidden_act", {"silu", "swish"}, "silu");
  if (config.Bool("mlp_bias", false)) config.Reject("mlp_bias", "no supported model has that");
  ModelConfig model;
  model.vocab_size = config.Int("vocab_size", {1, 1 << 24});
  model.hidden = model.moe.hidden = config.Int("hidden_size", kWidths);
  model.max_positions = config.Int("max_position_embeddings", {1, kMaxPositions});
  model.norm_epsilon = static_cast<float>(config.Positive("rms_norm_eps", default_epsilon));
  model.tied_embeddings = config.Bool("tie_word_embeddings", false);
  model.moe.router = router;
  model.experts_per_layer.assign(config.Int("num_hidden_layers", {1, 256}), router.experts);
  return model;
}

Scoring ReadScoring(const ConfigReader& config, std::string_view fallback) {
  const auto name = config.Choice("scoring_func", {"softmax", "sigmoid", "sqrtsoftplus"}, fallback);
  return name == "softmax"   ? Scoring::kSoftmax
         : name == "sigmoid" ? Scoring::kSigmoid
                             : Scoring::kSqrtSoftplus;
}

void ReadSharedExperts(const ConfigReader& config, int default_count, MoeConfig& moe) {
  moe.width = config.Int("moe_intermediate_size", kWidths);
  moe.shared_width = moe.width * config.Int("n_shared_experts", {0, kWidths.max / moe.width}, default_count);
}

std::vector<bool> ReadLayerKinds(const ConfigReader& config, std::string_view key,
                                 std::array<std::string_view, 2> kinds, int layers, LayerTest fallback) {
  const std::vector<std::string> listed = config.Strings(key);
  std::vector<bool> is_second(layers);
  for (int layer = 0; layer < layers; ++layer) {
    if (config.Has(key) && (layer >= Count(listed) || std::ranges::count(kinds, listed[layer]) == 0)) {
      config.Reject(
          key, fmt::format("it must have {} or {} for each of the {} layers", kinds[0], kinds[1], layers));
    }
    is_second[layer] = config.Has(key) ? listed[layer] == kinds[1] : fallback(layer);
  }
  return is_second;
}

void KeepExpertsWhere(const ConfigReader& config, LayerTest has_experts, ModelConfig& model) {
  const std::vector<bool> sparse =
      ReadLayerKinds(config, "mlp_layer_types", {"dense", "sparse"}, model.layers(), has_experts);
  for (int layer = 0; layer < model.layers(); ++layer) {
    if (sparse[layer]) continue;
    model.experts_per_layer[layer] = 0;
    model.dense_width = config.Int("intermediate_size", kWidths);
  }
}

void ReadWindows(const ConfigReader& config, int window, LayerTest slides, GqaConfig& gqa) {
  const std::vector<bool> sliding = ReadLayerKinds(
      config, "layer_types", {"full_attention", "sliding_attention"}, Count(gqa.windows), slides);
  std::ranges::transform(sliding, gqa.windows.begin(),
                         [&](bool is_sliding) { return is_sliding ? window : 0; });
}

GqaConfig ReadGqa(const ConfigReader& config, const ModelConfig& model) {
  GqaConfig gqa{.windows = std::vector<int>(model.layers())};
  gqa.heads = config.Int("num_attention_heads", kHeadCounts);
  gqa.kv_heads = config.Int("num_key_value_heads", kHeadCounts, gqa.heads);
  if (gqa.heads % gqa.kv_heads != 0) {
    config.Reject("num_key_value_heads", fmt::format("it must divide num_attention_heads = {}", gqa.heads));
  }
  gqa.head_cols = config.Int("head_dim", kHeadWidths, model.hidden / gqa.heads);
  if (gqa.head_cols == 0 || gqa.head_cols % 2 != 0 || gqa.head_cols > kHeadWidths.max) {
    config.Reject(config.Has("head_dim") ? "head_dim" : "num_attention_heads",
                  fmt::format("a head needs an even width from 2 to {}, and this makes it {}",
                              kHeadWidths.max, gqa.head_cols));
  }
  gqa.scale = static_cast<float>(1 / std::sqrt(gqa.head_cols));
  return gqa;
}

}  // namespace moiety
