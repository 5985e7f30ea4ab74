// gpt-oss: attention sinks, a sliding window in every other layer, and a clamped SwiGLU with biases.

#include "model/families/families.h"

namespace moiety {

ModelConfig ReadGptOss(const ConfigReader& config) {
  ModelConfig model = ReadDecoder(config, ReadRouter(config), 1e-5);
  MoeConfig& moe = model.moe;
  moe.router.renormalize = true;  // Equals the softmax of the chosen logits.
  moe.width = config.Int("intermediate_size", kWidths);
  moe.activation = {.alpha = static_cast<float>(config.Positive("swiglu_alpha", 1.702)),
                    .limit = static_cast<float>(config.Positive("swiglu_limit", 7)),
                    .up_offset = 1};
  moe.namings = {{.router = "mlp.router.weight", .experts = FfnNames::Fused("mlp.experts.")},
                 {.router = "mlp.router.weight"}};  // llm-compressor stores each expert by itself.
  moe.needs_biases = moe.interleaved = moe.transposed = true;

  GqaConfig gqa = ReadGqa(config, model);
  gqa.has_input_bias = gqa.has_output_bias = config.Bool("attention_bias", true);
  gqa.has_sinks = true;
  SetWindowedMixers(
      config, gqa, config.Int("sliding_window", kWindows, 128), [](int layer) { return layer % 2 == 0; },
      model);
  model.ropes.front() = ReadRope(config, gqa.head_cols, 150000);
  return model;
}

}  // namespace moiety
