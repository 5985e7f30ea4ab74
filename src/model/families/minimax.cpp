// MiniMax-M2: a sigmoid router, a query and key norm over all heads, and RoPE on a part of each head.

#include "model/families/families.h"

namespace moiety {

ModelConfig ReadMiniMaxM2(const ConfigReader& config) {
  ModelConfig model = ReadDecoder(config, ReadSigmoidRouter(config, 1), 1e-6);
  if (config.Int("shared_intermediate_size", {0, kWidths.max}, 0) != 0)
    config.Reject("shared_intermediate_size", "this model type has no shared experts");
  model.moe.width = config.Int("intermediate_size", kWidths);
  model.moe.namings.push_back({.experts = FfnNames::Numbered("mlp.experts.{}.")});
  model.storage.renamings = {{".block_sparse_moe.", ".mlp."}, {".mlp.e_score_", ".mlp.gate.e_score_"}};

  GqaConfig gqa = ReadGqa(config, model);
  gqa.norm = QueryKeyNorm::kOverAllHeads;
  SetMixers(gqa, model);
  const double rotated_cols = config.Int("rotary_dim", {2, gqa.head_cols}, gqa.head_cols);
  model.ropes.front() = ReadRope(config, gqa.head_cols, 5e6, rotated_cols / gqa.head_cols);
  return model;
}

}  // namespace moiety
