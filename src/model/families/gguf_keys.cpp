#include "model/families/gguf_keys.h"

#include <algorithm>
#include <array>

#include "model/families/families.h"

namespace moiety {

void TranslateDecoder(GgufTranslation& file) {
  file.Copy("hidden_size", "embedding_length");
  file.Copy("max_position_embeddings", "context_length");
  file.Copy("rms_norm_eps", "attention.layer_norm_rms_epsilon", 0);
  file.Copy("num_attention_heads", "attention.head_count");
  file.Copy("intermediate_size", "feed_forward_length");
  file.Copy("moe_intermediate_size", "expert_feed_forward_length");
  file.Copy("n_routed_experts", "expert_count");
  file.Copy("num_experts_per_tok", "expert_used_count");
  file.Set("tie_word_embeddings", Flag(!file.HasTensor("output.weight")));
  file.Expect("attention.causal", 1);
  // For text, the sections of multimodal RoPE all have the same position.
  file.Pass({"embedding_length_out", "pooling_type", "rope.dimension_sections", "rope.section_order",
             "rope.scaling.finetuned"});
}

void TranslateExpertWidth(GgufTranslation& file) {
  if (file.Has("expert_feed_forward_length")) file.Copy("intermediate_size", "expert_feed_forward_length");
}

void TranslateDenseLayers(GgufTranslation& file) {
  const int leading = file.Int("leading_dense_block_count", {0, kWidths.max}, 0);
  const auto is_dense = [&](int layer) {
    return layer < leading || file.HasTensor(layer, "ffn_down.weight");
  };
  file.SetByLayer("mlp_layer_types", "dense", "sparse", is_dense, "leading_dense_block_count");
}

void TranslateRope(GgufTranslation& file) {
  file.Copy("rope_theta", "rope.freq_base", 1e4);
  file.Expect("rope.scaling.attn_factor", 1);
  const std::string_view type = file.Choice("rope.scaling.type", {"none", "linear", "yarn"}, "linear");
  const char* factor = file.Has("rope.scale_linear") ? "rope.scale_linear" : "rope.scaling.factor";
  const bool scales = file.Number(factor).value_or(0) != 0 && type != "none";
  file.Set("rope_scaling.rope_type", std::string(scales ? type : "default"), "rope.scaling.type");
  file.Copy("rope_scaling.factor", factor);
  file.Copy("rope_scaling.original_max_position_embeddings", "rope.scaling.original_context_length");
  file.Copy("rope_scaling.attention_factor", "rope.scaling.yarn_attn_factor");
  file.Copy("rope_scaling.beta_fast", "rope.scaling.yarn_beta_fast");
  file.Copy("rope_scaling.beta_slow", "rope.scaling.yarn_beta_slow");
  file.Copy("rope_scaling.truncate", "rope.scaling.yarn_truncate");
  file.Expect("rope.scaling.yarn_ext_factor", 1);
}

int TranslateGqa(GgufTranslation& file) {
  TranslateRope(file);
  file.Copy("num_key_value_heads", "attention.head_count_kv");
  const double heads = std::max(1.0, file.Number("attention.head_count").value_or(1));
  const int cols = file.Int("attention.key_length", kHeadWidths,
                            static_cast<int>(file.Int("embedding_length", kWidths) / heads));
  file.Set("head_dim", static_cast<double>(cols), "attention.key_length");
  file.Expect("attention.value_length", cols);
  // The family multiplies the width by this fraction and rounds down, hence the half.
  const int rotated = file.Int("rope.dimension_count", {1, cols}, cols);
  file.Set("partial_rotary_factor", rotated == cols ? 1 : (rotated + 0.5) / cols, "rope.dimension_count");
  for (const char* setting : {"attention_bias", "qkv_bias"})
    file.Set(setting, Flag(file.AnyLayerHas("attn_q.bias") || file.AnyLayerHas("attn_qkv.bias")));
  return cols;
}

void TranslateMla(GgufTranslation& file) {
  file.Copy("q_lora_rank", "attention.q_lora_rank");
  file.Copy("kv_lora_rank", "attention.kv_lora_rank");
  file.Copy("qk_rope_head_dim", "rope.dimension_count");
  // In files with attn_k_b and attn_v_b, the plain keys describe the cache and not a head.
  const std::string suffix = file.Has("attention.key_length_mla") ? "_mla" : "";
  const int rotated = file.Int("rope.dimension_count", {0, kHeadWidths.max});
  const std::string key = "attention.key_length" + suffix;
  file.Set("qk_nope_head_dim", 1.0 * file.Int(key, {rotated + 1, rotated + kHeadWidths.max}) - rotated, key);
  file.Copy("v_head_dim", "attention.value_length" + suffix);
  file.Set("attention_bias", Flag(file.AnyLayerHas("attn_kv_a_mqa.bias")));
  file.Pass({"attention.head_count_kv", "attention.key_length", "attention.value_length"});

  TranslateRope(file);
  // This key is a tenth of mscale_all_dim. No key has mscale, which in every published model equals that.
  constexpr std::string_view kGain = "rope.scaling.yarn_log_multiplier";
  if (const double gain = file.Number(kGain).value_or(0); gain != 0) {
    file.Set("rope_scaling.mscale_all_dim", 10 * gain, kGain);
    file.Set("rope_scaling.mscale", 10 * gain, kGain);
  }
}

void TranslateIndexer(GgufTranslation& file) {
  file.Copy("index_n_heads", "attention.indexer.head_count");
  file.Copy("index_head_dim", "attention.indexer.key_length");
  file.Copy("index_topk", "attention.indexer.top_k");
}

void TranslateSharedIndexers(GgufTranslation& file) {
  constexpr std::string_view kKey = "attention.indexer.types";
  const std::vector<double> own = file.Has(kKey) ? file.ByLayer(kKey) : std::vector(file.layers(), 1.0);
  file.SetByLayer(
      "indexer_types", "full", "shared", [&](int layer) { return own[layer] != 0; }, kKey);
}

void TranslatePlainRouter(GgufTranslation& file, bool renormalizes) {
  file.Expect("expert_gating_func", kSoftmaxGating);
  file.Expect("expert_weights_scale", 1);
  file.Expect("expert_group_count", 1);
  file.Expect("expert_group_used_count", 1);
  file.Expect("expert_weights_norm", Flag(renormalizes));
  file.Set("norm_topk_prob", Flag(renormalizes));
}

void TranslateRouter(GgufTranslation& file, GatingFunction usual, bool renormalizes) {
  const int given = file.Int("expert_gating_func", {0, kSqrtSoftplusGating}, 0);
  constexpr std::array kNames = {"", "softmax", "sigmoid", "softmax of the chosen", "sqrtsoftplus"};
  file.Set("scoring_func", kNames.at(given == 0 ? usual : given), "expert_gating_func");
  file.Copy("norm_topk_prob", "expert_weights_norm", Flag(renormalizes));
  const double scale = file.Number("expert_weights_scale").value_or(0);
  file.Set("routed_scaling_factor", scale == 0 ? 1 : scale, "expert_weights_scale");
  file.Copy("n_group", "expert_group_count");
  file.Copy("topk_group", "expert_group_used_count");
}

void TranslateSharedExperts(GgufTranslation& file) {
  file.Copy("n_shared_experts", "expert_shared_count", 0);
  file.Pass({"expert_shared_feed_forward_length"});  // It follows from the count.
}

void TranslateSwigluLimit(GgufTranslation& file) {
  const std::optional<double> limit = file.Number("swiglu_clamp_exp");
  if (!limit) file.Reject("swiglu_clamp_exp", "this architecture needs it");
  file.Copy("swiglu_limit", "swiglu_clamp_exp");
  file.Expect("swiglu_clamp_shexp", *limit);
}

void TranslateHyperConnections(GgufTranslation& file) {
  file.Copy("hc_mult", "hyper_connection.count");
  file.Copy("hc_eps", "hyper_connection.epsilon");
  file.Copy("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations");
}

}  // namespace moiety
