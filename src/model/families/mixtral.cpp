// Mixtral: grouped-query attention and a renormalised softmax router.

#include "model/families/families.h"

namespace moiety {

ModelConfig ReadMixtral(const ConfigReader& config) {
  ModelConfig model = ReadDecoder(config, ReadRouter(config), 1e-5);

  GqaConfig gqa = ReadGqa(config, model);
  gqa.window = config.Int("sliding_window", kWindows, 0);
  SetMixers(gqa, model);
  model.ropes.front() = ReadRope(config, gqa.head_cols, 1e6);

  model.moe.router.renormalize = true;
  model.moe.width = config.Int("intermediate_size", kWidths);
  model.moe.namings.front() = {"block_sparse_moe.gate.weight",
                               FfnNames::Numbered("block_sparse_moe.experts.{}.")};
  // llm-compressor's names.
  model.moe.namings.push_back(
      {"block_sparse_moe.gate.weight", FfnNames::Projections("block_sparse_moe.experts.{}.")});
  return model;
}

}  // namespace moiety
