#include <fmt/core.h>

#include <cmath>

#include "model/families/families.h"

namespace moiety {

ModelConfig ReadDecoder(const ConfigReader& config, const RouterConfig& router, double default_epsilon) {
  config.Choice("hidden_act", {"silu", "swish"}, "silu");
  if (config.Bool("mlp_bias", false)) config.Reject("mlp_bias", "moiety has no feed-forward biases");
  ModelConfig model;
  model.vocab_size = config.Int("vocab_size", {1, 1 << 24});
  model.hidden = config.Int("hidden_size", kWidths);
  model.max_positions = config.Int("max_position_embeddings", {1, 1 << 30});
  model.norm_epsilon = static_cast<float>(config.Positive("rms_norm_eps", default_epsilon));
  model.tied_embeddings = config.Bool("tie_word_embeddings", false);
  model.moe.router = router;
  model.experts_per_layer.assign(config.Int("num_hidden_layers", {1, 256}), router.experts);
  return model;
}

GqaConfig ReadGqa(const ConfigReader& config, int hidden) {
  GqaConfig gqa;
  gqa.heads = config.Int("num_attention_heads", kHeadCounts);
  gqa.kv_heads = config.Int("num_key_value_heads", kHeadCounts, gqa.heads);
  if (gqa.heads % gqa.kv_heads != 0) {
    config.Reject("num_key_value_heads", fmt::format("it must divide num_attention_heads = {}", gqa.heads));
  }
  gqa.head_cols = config.Int("head_dim", kHeadWidths, hidden / gqa.heads);
  if (gqa.head_cols == 0 || gqa.head_cols % 2 != 0 || gqa.head_cols > kHeadWidths.max) {
    config.Reject(config.Has("head_dim") ? "head_dim" : "num_attention_heads",
                  fmt::format("a head needs an even width from 2 to {}, and this makes it {}",
                              kHeadWidths.max, gqa.head_cols));
  }
  gqa.scale = static_cast<float>(1 / std::sqrt(gqa.head_cols));
  return gqa;
}

}  // namespace moiety
