// Qwen's MoE models: 1.5 and 2, then 3.

#include <algorithm>

#include "model/families/families.h"

namespace moiety {
namespace {

ModelConfig ReadQwen(const ConfigReader& config) {
  ModelConfig model = ReadDecoder(config, ReadRouter(config), 1e-6);
  model.moe.router.renormalize = config.Bool("norm_topk_prob", false);
  model.moe.width = config.Int("moe_intermediate_size", kWidths);
  const std::vector<int> dense = config.Ints("mlp_only_layers", {0, kWidths.max});
  const int period = config.Int("decoder_sparse_step", kWidths, 1);
  KeepExpertsWhere(
      config, [&](int layer) { return std::ranges::count(dense, layer) == 0 && (layer + 1) % period == 0; },
      model);

  const GqaConfig gqa = ReadGqa(config, model);
  model.attention = gqa;
  model.rope = ReadRope(config, gqa.head_cols, 1e4);
  return model;
}

int ReadQwenWindow(const ConfigReader& config) {
  return config.Bool("use_sliding_window", false) ? config.Int("sliding_window", kWindows, 0) : 0;
}

}  // namespace

ModelConfig ReadQwen2Moe(const ConfigReader& config) {
  ModelConfig model = ReadQwen(config);
  auto& gqa = std::get<GqaConfig>(model.attention);
  gqa.has_input_bias = config.Bool("qkv_bias", true);
  const int windowed = config.Int("max_window_layers", {0, kWidths.max}, 28);
  ReadWindows(
      config, ReadQwenWindow(config), [&](int layer) { return layer % 2 == 0 && layer < windowed; }, gqa);

  model.moe.shared_width = config.Int("shared_expert_intermediate_size", {0, kWidths.max});
  model.moe.gates_shared = true;
  for (MoeNames& names : model.moe.namings) names.shared = FfnNames::Projections("mlp.shared_expert.");
  return model;
}

ModelConfig ReadQwen3Moe(const ConfigReader& config) {
  ModelConfig model = ReadQwen(config);
  auto& gqa = std::get<GqaConfig>(model.attention);
  gqa.has_input_bias = gqa.has_output_bias = config.Bool("attention_bias", false);
  gqa.norm = QueryKeyNorm::kPerHead;
  std::ranges::fill(gqa.windows, ReadQwenWindow(config));
  return model;
}

}  // namespace moiety
