// Granite MoE: stacked experts, and multipliers on the embeddings, attention, residual stream and logits.

#include "model/families/families.h"

namespace moiety {

ModelConfig ReadGraniteMoe(const ConfigReader& config) {
  ModelConfig model = ReadDecoder(config, ReadRouter(config), 1e-6);
  model.embedding_scale = static_cast<float>(config.Number("embedding_multiplier", 1));
  model.residual.scale = static_cast<float>(config.Number("residual_multiplier", 1));
  model.logit_divisor = static_cast<float>(config.Positive("logits_scaling", 1));

  GqaConfig gqa = ReadGqa(config, model);
  gqa.scale = static_cast<float>(config.Number("attention_multiplier", 1));
  gqa.has_input_bias = gqa.has_output_bias = config.Bool("attention_bias", false);
  SetMixers(gqa, model);
  model.ropes.front() = ReadRope(config, gqa.head_cols, 1e4);

  // Granite takes the softmax of the chosen logits, which equals renormalising the softmax of all.
  model.moe.router.renormalize = true;
  model.moe.width = config.Int("intermediate_size", kWidths);
  model.moe.namings = {
      {"block_sparse_moe.router.layer.weight",
       {"block_sparse_moe.input_linear.weight", "", "block_sparse_moe.output_linear.weight"}},
      {"block_sparse_moe.router.weight", FfnNames::Fused("block_sparse_moe.experts.")},
      // The names of llm-compressor and of auto-round, which store each expert by itself.
      {"block_sparse_moe.router.layer.weight", FfnNames::Projections("block_sparse_moe.experts.{}.")},
      {"block_sparse_moe.router.layer.weight",
       {"block_sparse_moe.experts.{}.input_linear.weight", "",
        "block_sparse_moe.experts.{}.output_linear.weight"}},
  };
  return model;
}

}  // namespace moiety
