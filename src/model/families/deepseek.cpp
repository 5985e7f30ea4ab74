// DeepSeek V2, V3 and V3.2. R1 and Kimi K2 are V3 with other numbers.

#include <cmath>

#include "model/families/families.h"

namespace moiety {
namespace {

RouterConfig ReadDeepSeekRouter(const ConfigReader& config, std::string_view default_scoring,
                                std::string_view default_method) {
  RouterConfig router = ReadRouter(config);
  router.scoring = ReadScoring(config, default_scoring);
  const auto method =
      config.Choice("topk_method", {"greedy", "group_limited_greedy", "noaux_tc"}, default_method);
  router.has_bias = method == "noaux_tc";
  if (method != "greedy") ReadRouterGroups(config, router);
  return router;
}

MlaConfig ReadMla(const ConfigReader& config) {
  MlaConfig mla;
  mla.heads = config.Int("num_attention_heads", kHeadCounts);
  mla.query_latent_cols = config.Int("q_lora_rank", {0, kWidths.max}, 0);
  mla.latent_cols = config.Int("kv_lora_rank", kHeadWidths);
  mla.nope_cols = config.Int("qk_nope_head_dim", kHeadWidths);
  mla.rope_cols = config.Int("qk_rope_head_dim", kHeadWidths);
  if (mla.rope_cols % 2 != 0) config.Reject("qk_rope_head_dim", "it must be even");
  mla.value_cols = config.Int("v_head_dim", kHeadWidths);
  mla.has_bias = config.Bool("attention_bias", false);
  return mla;
}

ModelConfig ReadDeepSeek(const ConfigReader& config, const RouterConfig& router) {
  ModelConfig model = ReadDecoder(config, router, 1e-6);

  MlaConfig mla = ReadMla(config);
  model.rope = ReadRope(config, mla.rope_cols, 1e4);
  model.rope.style = config.Bool("rope_interleave", true) ? RopeStyle::kPairs : RopeStyle::kHalves;
  mla.scale = static_cast<float>(model.rope.softmax_gain / std::sqrt(mla.nope_cols + mla.rope_cols));
  model.attention = mla;

  ReadSharedExperts(config, 0, model.moe);
  const int leading_dense = config.Int("first_k_dense_replace", {0, kWidths.max}, 0);
  const int period = config.Int("moe_layer_freq", kWidths, 1);
  KeepExpertsWhere(
      config, [&](int layer) { return layer >= leading_dense && layer % period == 0; }, model);
  return model;
}

}  // namespace

ModelConfig ReadDeepSeekV2(const ConfigReader& config) {
  RouterConfig router = ReadDeepSeekRouter(config, "softmax", "greedy");
  // DeepSeek's code renormalises or scales, never both. transformers ignores norm_topk_prob here.
  router.renormalize = config.Bool("norm_topk_prob", false) && router.top_k > 1;
  if (!router.renormalize) router.scale = static_cast<float>(config.Positive("routed_scaling_factor", 1));
  return ReadDeepSeek(config, router);
}

ModelConfig ReadDeepSeekV3(const ConfigReader& config) {
  RouterConfig router = ReadDeepSeekRouter(config, "sigmoid", "noaux_tc");
  router.renormalize = config.Bool("norm_topk_prob", true);
  router.scale = static_cast<float>(config.Positive("routed_scaling_factor", 2.5));
  return ReadDeepSeek(config, router);
}

ModelConfig ReadDeepSeekV32(const ConfigReader& config) {
  ModelConfig model = ReadDeepSeekV3(config);
  auto& mla = std::get<MlaConfig>(model.attention);
  if (mla.query_latent_cols == 0) config.Reject("q_lora_rank", "the indexer reads the compressed queries");
  mla.indexer = {.heads = config.Int("index_n_heads", kHeadCounts),
                 .head_cols = config.Int("index_head_dim", {mla.rope_cols, kHeadWidths.max}),
                 .top_k = config.Int("index_topk", kWidths)};
  return model;
}

}  // namespace moiety
