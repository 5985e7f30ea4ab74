// GLM, whose experts are DeepSeek-V3's. 4.5 has grouped-query attention, 4.7-Flash MLA, and 5 MLA with
// indexers that later layers share. 5.3-Flash has KDA, MLA with a pooled indexer, and mHC.

#include <algorithm>

#include "model/families/families.h"

namespace moiety {
namespace {

ModelConfig ReadGlm(const ConfigReader& config, double default_scale, int default_dense_layers) {
  ModelConfig model = ReadDecoder(config, ReadSigmoidRouter(config, default_scale), 1e-5);
  ReadSharedExperts(config, 1, model.moe);
  KeepLeadingLayersDense(config, default_dense_layers, model);
  return model;
}

// Marks the layers that have no indexer of their own.
void ShareIndexers(const ConfigReader& config, ModelConfig& model) {
  const std::vector<std::string> pattern = config.Strings("index_topk_pattern");
  const bool has_letters = !config.Has("indexer_types") && pattern.size() == 1;
  if (has_letters &&
      (Count(pattern[0]) < model.layers() || pattern[0].find_first_not_of("FS") != std::string::npos))
    config.Reject("index_topk_pattern", "it must have F or S for each layer");
  const int period = std::max(1, config.Int("index_topk_freq", {0, kWidths.max}, 1));
  const int offset = config.Int("index_skip_topk_offset", {0, kWidths.max}, 2);
  const std::string_view key =
      pattern.size() > 1 ? config.Spelling({"indexer_types", "index_topk_pattern"}) : "indexer_types";
  const std::vector<int> shared =
      ReadLayerKinds(config, key, {"full", "shared"}, model.layers(), [&](int layer) {
        return has_letters ? pattern[0][layer] == 'S' : std::max(layer - offset + 1, 0) % period != 0;
      });
  for (int layer = 0; layer < model.layers(); ++layer) {
    auto* mla = std::get_if<MlaConfig>(&model.specs[layer].mixer);
    if (mla != nullptr && mla->indexer && shared[layer] != 0)
      mla->indexer->keys = IndexerConfig::Keys::kShared;
  }
  if (!model.CanBeginStage(0))
    config.Reject(key, "the first layer with attention needs an indexer of its own");
}

float ReadDecayLowerBound(const ConfigReader& config) {
  const std::optional<ConfigReader> kda = config.Object("linear_attn_config");
  const bool is_nested = kda && kda->Has("gate_lower_bound");
  const ConfigReader settings = is_nested ? kda.value_or(config) : config;
  const std::string_view key = is_nested ? "gate_lower_bound" : "linear_lower_bound";
  // The bound has no default, since KDA computes its decay by another formula when there is none.
  const double bound = settings.Number(key);
  if (bound >= 0) settings.Reject(key, "it must be negative");
  return static_cast<float>(bound);
}

}  // namespace

ModelConfig ReadGlm4Moe(const ConfigReader& config) {
  ModelConfig model = ReadGlm(config, 1, 1);
  GqaConfig gqa = ReadGqa(config, model);
  gqa.has_input_bias = config.Bool("attention_bias", false);
  if (config.Bool("use_qk_norm", false)) gqa.norm = QueryKeyNorm::kPerHead;
  SetMixers(gqa, model);
  SetMtpBlock(gqa, model);
  model.ropes.front() = ReadRope(config, gqa.head_cols, 1e4, /*default_fraction=*/0.5);
  return model;
}

ModelConfig ReadGlm4MoeLite(const ConfigReader& config) {
  ModelConfig model = ReadGlm(config, 1.8, 1);
  const MlaConfig mla = ReadRotaryMla(config, model);
  SetMixers(mla, model);
  SetMtpBlock(mla, model);
  return model;
}

ModelConfig ReadGlmMoeDsa(const ConfigReader& config) {
  ModelConfig model = ReadGlm(config, 2.5, 3);
  MlaConfig mla = ReadRotaryMla(config, model);
  IndexerConfig& indexer = mla.indexer.emplace(ReadIndexer(config, mla.query_latent_cols, mla.rope_cols));
  if (config.Bool("indexer_rope_interleave", true)) indexer.rope_style = RopeStyle::kPairs;
  SetMixers(mla, model);
  SetMtpBlock(mla, model);
  ShareIndexers(config, model);
  return model;
}

ModelConfig ReadGlm5Next(const ConfigReader& config) {
  for (const char* key : {"mhc", "mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail"}) {
    if (!config.Bool(key, true)) config.Reject(key, "moiety supports only true");
  }
  ModelConfig model = ReadGlm(config, 2.5, 3);
  model.moe.activation.limit = static_cast<float>(config.Positive("swiglu_limit", 10));
  ReadHyperConnections(config, model);
  model.residual.head_takes_mean = true;

  MlaConfig mla = ReadMla(config, /*least_rope_cols=*/0);
  if (mla.rope_cols != 0) config.Reject("qk_rope_head_dim", "this model type has no RoPE");
  mla.latent_epsilon = model.norm_epsilon;
  IndexerConfig& indexer = mla.indexer.emplace(ReadIndexer(config, mla.query_latent_cols, 0));
  indexer.keys = IndexerConfig::Keys::kGatedMean;
  indexer.ratio = config.Int("index_kpool", kRatios, 16);
  if (indexer.top_k % indexer.ratio != 0) config.Reject("index_kpool", "it must divide index_topk");
  indexer.top_k /= indexer.ratio;
  SetMixers(mla, model);
  SetMtpBlock(mla, model);

  DeltaConfig kda = ReadKda(config, model);
  kda.decay_lower_bound = ReadDecayLowerBound(config);
  const std::optional<ConfigReader> settings = config.Object("linear_attn_config");
  const std::vector<int> listed =
      settings ? settings->Ints("kda_layers", {0, kWidths.max}) : std::vector<int>();
  SetLinearMixers(config, kda, model, [&](int layer) {
    return listed.empty() ? layer % 4 != 3 : std::ranges::count(listed, layer) > 0;
  });
  ShareIndexers(config, model);
  return model;
}

}  // namespace moiety
