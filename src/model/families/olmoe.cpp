// OLMoE: a query and key norm over all heads, and optional clipping of queries, keys and values.

#include "model/families/families.h"

namespace moiety {

ModelConfig ReadOlmoe(const ConfigReader& config) {
  ModelConfig model = ReadDecoder(config, ReadRouter(config), 1e-5);
  model.moe.router.renormalize = config.Bool("norm_topk_prob", false);
  model.moe.width = config.Int("intermediate_size", kWidths);

  GqaConfig gqa = ReadGqa(config, model);
  gqa.has_input_bias = gqa.has_output_bias = config.Bool("attention_bias", false);
  gqa.norm = QueryKeyNorm::kOverAllHeads;
  if (config.Has("clip_qkv")) gqa.limit = static_cast<float>(config.Positive("clip_qkv"));
  SetMixers(gqa, model);
  model.ropes.front() = ReadRope(config, gqa.head_cols, 1e4);
  return model;
}

}  // namespace moiety
