// DeepSeek V2, V3 and V3.2. R1 and Kimi K2 are V3 with other numbers.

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

ModelConfig ReadDeepSeek(const ConfigReader& config, const RouterConfig& router) {
  ModelConfig model = ReadDecoder(config, router, 1e-6);
  SetMixers(ReadRotaryMla(config, model), model);
  ReadSharedExperts(config, 0, model.moe);
  KeepLeadingLayersDense(config, 0, model);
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
  ModelConfig model = ReadDeepSeek(config, router);
  SetMtpBlock(model.specs.front().mixer, model);
  return model;
}

ModelConfig ReadDeepSeekV32(const ConfigReader& config) {
  ModelConfig model = ReadDeepSeekV3(config);
  MlaConfig mla = std::get<MlaConfig>(model.specs.front().mixer);
  mla.indexer = ReadIndexer(config, mla.query_latent_cols, mla.rope_cols);
  SetMixers(mla, model);
  SetMtpBlock(mla, model);
  return model;
}

}  // namespace moiety
