// GLM-4.5 and later: DeepSeek-V3's experts with grouped-query attention.

#include "model/families/families.h"

namespace moiety {

ModelConfig ReadGlm4Moe(const ConfigReader& config) {
  RouterConfig router = ReadRouter(config);
  router.scoring = Scoring::kSigmoid;
  router.has_bias = true;
  ReadRouterGroups(config, router);
  router.renormalize = config.Bool("norm_topk_prob", true);
  router.scale = static_cast<float>(config.Positive("routed_scaling_factor", 1));
  ModelConfig model = ReadDecoder(config, router, 1e-5);
  ReadSharedExperts(config, 1, model.moe);
  const int leading_dense = config.Int("first_k_dense_replace", {0, kWidths.max}, 1);
  KeepExpertsWhere(
      config, [&](int layer) { return layer >= leading_dense; }, model);

  GqaConfig gqa = ReadGqa(config, model);
  gqa.has_input_bias = config.Bool("attention_bias", false);
  if (config.Bool("use_qk_norm", false)) gqa.norm = QueryKeyNorm::kPerHead;
  model.attention = gqa;
  model.rope = ReadRope(config, gqa.head_cols, 1e4, /*default_fraction=*/0.5);
  return model;
}

}  // namespace moiety
