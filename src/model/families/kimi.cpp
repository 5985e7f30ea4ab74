// Kimi K2.5, whose text model is K2, and Kimi Linear: KDA, with a layer of MLA without RoPE after every few.

#include <algorithm>

#include "model/families/families.h"

namespace moiety {

ModelConfig ReadKimiK25(const ConfigReader& config) {
  config.Choice("model_type", {"kimi_k2", "deepseek_v3"}, "kimi_k2");
  ModelConfig model = ReadDeepSeekV3(config);
  model.storage.renamings = {
      {"^language_model.model.blocks.", "model.layers."}};  // As transformers saves it.
  return model;
}

ModelConfig ReadKimiLinear(const ConfigReader& config) {
  ModelConfig model = ReadDecoder(config, ReadSigmoidRouter(config, 2.446), 1e-5);
  ReadSharedExperts(config, 1, model.moe);
  KeepLeadingLayersDense(config, 1, model);
  model.moe.namings.push_back({.experts = FfnNames::Numbered("mlp.experts.{}.")});
  model.storage.renamings = {{".block_sparse_moe.", ".mlp."}};

  if (!config.Bool("mla_use_nope", true)) config.Reject("mla_use_nope", "this model type has no RoPE");
  const std::optional<ConfigReader> kda = config.Object("linear_attn_config");
  if (!config.Has("layer_types") && !(kda && kda->Has("kda_layers")))
    config.Reject("linear_attn_config", "it must list the kda_layers");
  const std::vector<int> listed = kda ? kda->Ints("kda_layers", kWidths) : std::vector<int>();  // From 1.
  SetMixers(ReadMla(config), model);
  SetLinearMixers(config, ReadKda(config, model), model,
                  [&](int layer) { return std::ranges::count(listed, layer + 1) > 0; });
  return model;
}

}  // namespace moiety
