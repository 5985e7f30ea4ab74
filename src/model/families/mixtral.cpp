#include "model/families/families.h"

namespace moiety {

ModelConfig ReadMixtral(const ConfigReader& config) {
  ModelConfig model = ReadDecoder(config, ReadRouter(config), 1e-5);

  GqaConfig gqa = ReadGqa(config, model.hidden);
  gqa.window = config.Int("sliding_window", {1, 1 << 30}, 0);
  model.attention = gqa;
  model.rope = ReadRope(config, gqa.head_cols, 1e6);

  model.moe.router.renormalize = true;
  model.moe.width = config.Int("intermediate_size", kWidths);
  model.moe.namings = {
      {"block_sparse_moe.gate.weight", "block_sparse_moe.experts.{}.w1.weight",
       "block_sparse_moe.experts.{}.w3.weight", "block_sparse_moe.experts.{}.w2.weight"},
      MoeNames::Fused(),
  };
  return model;
}

}  // namespace moiety
