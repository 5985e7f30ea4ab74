// DeepSeek-V4's MoE layers only. Its attention and its residual streams are another architecture.

#include "model/families/families.h"

namespace moiety {

ModelConfig ReadDeepSeekV4(const ConfigReader& config) {
  RouterConfig router = ReadRouter(config);
  router.scoring = ReadScoring(config, "sqrtsoftplus");
  router.has_bias = router.renormalize = true;
  router.scale = static_cast<float>(config.Positive("routed_scaling_factor", 1.5));
  ModelConfig model = ReadDecoder(config, router, 1e-6);
  model.only_moe_layers = true;
  model.storage.renamings = {{"layers.", "model.layers."}};

  MoeConfig& moe = model.moe;
  ReadSharedExperts(config, 1, moe);
  if (const double limit = config.Number("swiglu_limit", 10); limit > 0)
    moe.activation.limit = static_cast<float>(limit);
  moe.hashed_tokens = model.vocab_size;
  const int leading_hashed = config.Int("num_hash_layers", {0, kWidths.max}, 3);
  const std::vector<bool> hashed =
      ReadLayerKinds(config, "mlp_layer_types", {"moe", "hash_moe"}, model.layers(),
                     [&](int layer) { return layer < leading_hashed; });
  for (int layer = 0; layer < model.layers(); ++layer) {
    if (hashed[layer]) moe.hashed_layers.push_back(layer);
  }
  moe.namings.insert(moe.namings.begin(), {.router = "ffn.gate.weight",
                                           .experts = FfnNames::Numbered("ffn.experts.{}."),
                                           .shared = FfnNames::Numbered("ffn.shared_experts."),
                                           .correction_bias = "ffn.gate.bias",
                                           .hash_table = "ffn.gate.tid2eid"});
  return model;
}

}  // namespace moiety
