// The config readers that several families share.

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "model/families/families.h"

namespace moiety {

ModelConfig ReadDecoder(const ConfigReader& config, const RouterConfig& router, double default_epsilon) {
  config.Choice("hidden_act", {"silu", "swish"}, "silu");
  if (config.Bool("mlp_bias", false)) config.Reject("mlp_bias", "no supported model has that");
  ModelConfig model;
  model.vocab_size = config.Int("vocab_size", kVocabularies);
  model.hidden = model.moe.hidden = config.Int("hidden_size", kWidths);
  model.max_positions =
      config.Int(config.Spelling({"max_position_embeddings", "model_max_length"}), {1, kMaxPositions});
  model.norm_epsilon = static_cast<float>(config.Positive("rms_norm_eps", default_epsilon));
  model.tied_embeddings = config.Bool("tie_word_embeddings", false);
  model.moe.router = router;
  model.specs.assign(config.Int("num_hidden_layers", {1, 256}), {.experts = router.experts});
  return model;
}

Scoring ReadScoring(const ConfigReader& config, std::string_view fallback) {
  const auto name = config.Choice("scoring_func", {"softmax", "sigmoid", "sqrtsoftplus"}, fallback);
  return name == "softmax"   ? Scoring::kSoftmax
         : name == "sigmoid" ? Scoring::kSigmoid
                             : Scoring::kSqrtSoftplus;
}

void ReadSharedExperts(const ConfigReader& config, int default_count, MoeConfig& moe) {
  moe.width = config.Int("moe_intermediate_size", kWidths);
  moe.shared_width = moe.width * config.Int(config.Spelling({"n_shared_experts", "num_shared_experts"}),
                                            {0, kWidths.max / moe.width}, default_count);
}

std::vector<int> ReadLayerKinds(const ConfigReader& config, std::string_view key,
                                const std::vector<std::string_view>& kinds, int layers,
                                FunctionRef<int(int layer)> fallback) {
  const std::vector<std::string> listed = config.Strings(key);
  std::vector<int> indices(layers);
  for (int layer = 0; layer < layers; ++layer) {
    if (!config.Has(key)) {
      indices[layer] = fallback(layer);
      continue;
    }
    const auto kind = layer < Count(listed) ? std::ranges::find(kinds, listed[layer]) : kinds.end();
    if (kind == kinds.end())
      config.Reject(
          key, fmt::format("it must have {} for each of the {} layers", fmt::join(kinds, " or "), layers));
    indices[layer] = static_cast<int>(kind - kinds.begin());
  }
  return indices;
}

void SetLinearMixers(const ConfigReader& config, const DeltaConfig& mixer, ModelConfig& model,
                     LayerTest fallback) {
  const std::vector<int> kinds =
      ReadLayerKinds(config, "layer_types",
                     {"linear_attention", "full_attention", "indexed_attention", "deepseek_sparse_attention"},
                     model.layers(), [&](int layer) { return fallback(layer) ? 0 : 1; });
  SetMixers(mixer, model, [&](int layer) { return kinds[layer] == 0; });
}

void KeepExpertsWhere(const ConfigReader& config, LayerTest has_experts, ModelConfig& model) {
  const std::vector<int> sparse =
      ReadLayerKinds(config, "mlp_layer_types", {"dense", "sparse"}, model.layers(), has_experts);
  for (int layer = 0; layer < model.layers(); ++layer) {
    if (sparse[layer] != 0) continue;
    model.specs[layer].experts = 0;
    model.specs[layer].dense_width = config.Int("intermediate_size", kWidths);
  }
}

void KeepLeadingLayersDense(const ConfigReader& config, int default_count, ModelConfig& model) {
  const int count = config.Int("first_k_dense_replace", {0, kWidths.max}, default_count);
  const int period = config.Int("moe_layer_freq", kWidths, 1);
  KeepExpertsWhere(
      config, [&](int layer) { return layer >= count && layer % period == 0; }, model);
}

void SetMixers(const MixerConfig& mixer, ModelConfig& model, LayerTest test) {
  for (int layer = 0; layer < model.layers(); ++layer) {
    if (test(layer)) model.specs[layer].mixer = mixer;
  }
}

MtpConfig& SetMtpBlock(const MixerConfig& mixer, ModelConfig& model) {
  return model.mtp.emplace(MtpConfig{.block = {.mixer = mixer, .experts = model.moe.router.experts}});
}

std::vector<Storage::Renaming> MtpRenamings(const ModelConfig& model, const std::string& stored,
                                            NamePrefixes parts) {
  const std::string block = model.moe.Prefix(model.decoder_layers());
  std::vector<Storage::Renaming> renamings;
  for (const auto& [part, usual] : parts) renamings.push_back({"^" + stored + part, block + usual});
  return renamings;
}

void SetWindowedMixers(const ConfigReader& config, GqaConfig gqa, int window, LayerTest slides,
                       ModelConfig& model) {
  const std::vector<int> sliding =
      ReadLayerKinds(config, "layer_types", {"full_attention", "sliding_attention"}, model.layers(), slides);
  SetMixers(gqa, model);
  gqa.window = window;
  SetMixers(gqa, model, [&](int layer) { return sliding[layer] != 0; });
}

GqaConfig ReadGqa(const ConfigReader& config, const ModelConfig& model) {
  GqaConfig gqa;
  gqa.heads = config.Int("num_attention_heads", kHeadCounts);
  gqa.kv_heads = config.Int("num_key_value_heads", kHeadCounts, gqa.heads);
  if (gqa.heads % gqa.kv_heads != 0) {
    config.Reject("num_key_value_heads", fmt::format("it must divide num_attention_heads = {}", gqa.heads));
  }
  gqa.head_cols = config.Int("head_dim", kHeadWidths, model.hidden / gqa.heads);
  if (gqa.head_cols == 0 || gqa.head_cols % 2 != 0 || gqa.head_cols > kHeadWidths.max) {
    config.Reject(config.Has("head_dim") ? "head_dim" : "num_attention_heads",
                  fmt::format("a head needs an even width from 2 to {}, and this makes it {}",
                              kHeadWidths.max, gqa.head_cols));
  }
  gqa.scale = static_cast<float>(1 / std::sqrt(gqa.head_cols));
  return gqa;
}

MlaConfig ReadMla(const ConfigReader& config, int least_rope_cols) {
  MlaConfig mla;
  mla.heads = config.Int("num_attention_heads", kHeadCounts);
  mla.query_latent_cols = config.Int("q_lora_rank", {0, kWidths.max}, 0);
  mla.latent_cols = config.Int("kv_lora_rank", kHeadWidths);
  mla.nope_cols = config.Int("qk_nope_head_dim", kHeadWidths);
  mla.rope_cols = config.Int("qk_rope_head_dim", {least_rope_cols, kHeadWidths.max});
  if (mla.rope_cols % 2 != 0) config.Reject("qk_rope_head_dim", "it must be even");
  mla.value_cols = config.Int("v_head_dim", kHeadWidths);
  mla.has_bias = config.Bool("attention_bias", false);
  mla.scale = static_cast<float>(1 / std::sqrt(mla.nope_cols + mla.rope_cols));
  return mla;
}

MlaConfig ReadRotaryMla(const ConfigReader& config, ModelConfig& model) {
  MlaConfig mla = ReadMla(config);
  RopeConfig& rope = model.ropes.front() = ReadRope(config, mla.rope_cols, 1e4);
  rope.style = config.Bool("rope_interleave", true) ? RopeStyle::kPairs : RopeStyle::kHalves;
  mla.scale = static_cast<float>(rope.softmax_gain / std::sqrt(mla.nope_cols + mla.rope_cols));
  return mla;
}

IndexerConfig ReadIndexer(const ConfigReader& config, int query_latent_cols, int rope_cols) {
  if (query_latent_cols == 0) config.Reject("q_lora_rank", "the indexer reads the compressed queries");
  return {.heads = config.Int("index_n_heads", kHeadCounts),
          .head_cols = config.Int("index_head_dim", {std::max(rope_cols, 1), kHeadWidths.max}),
          .top_k = config.Int("index_topk", kWidths)};
}

DeltaConfig ReadKda(const ConfigReader& config, ModelConfig& model) {
  // Published configs have an object of these settings, and transformers saves them at the top.
  const std::optional<ConfigReader> own = config.Object("linear_attn_config");
  const auto read = [&](std::string_view key, std::string_view key_at_top, IntRange range) {
    return own && own->Has(key) ? own->Int(key, range) : config.Int(key_at_top, range);
  };
  const int heads = read("num_heads", "linear_num_heads", kHeadCounts);
  const int cols = read("head_dim", "linear_head_dim", kDeltaWidths);
  model.storage.renamings.push_back({".forget_gate.", "."});
  return {.form = DeltaConfig::Form::kLowRank,
          .key_heads = heads,
          .value_heads = heads,
          .key_cols = cols,
          .value_cols = cols,
          .taps = read("short_conv_kernel_size", "linear_conv_kernel_dim", kTaps),
          .output_gate = Pointwise::Function::kSigmoid};
}

void ReadHyperConnections(const ConfigReader& config, ModelConfig& model) {
  model.residual = {.kind = ResidualConfig::Kind::kHyper,
                    .streams = config.Int("hc_mult", {2, kMaxStreams}, 4),
                    .epsilon = static_cast<float>(config.Positive("hc_eps", 1e-6)),
                    .sinkhorn_iterations = config.Int("hc_sinkhorn_iters", {1, 1000}, 20)};
  std::vector<Storage::Renaming>& renamings = model.storage.renamings;
  renamings.insert(renamings.end(),
                   {{".attn_hc.", ".hc_attn_"}, {".ffn_hc.", ".hc_ffn_"}, {"hc_head.hc_", "hc_head_"}});
}

RouterConfig ReadSigmoidRouter(const ConfigReader& config, double default_scale) {
  config.Choice(config.Spelling({"scoring_func", "moe_router_activation_func"}), {"sigmoid"}, "sigmoid");
  RouterConfig router = ReadRouter(config);
  router.scoring = Scoring::kSigmoid;
  router.has_bias = true;
  ReadRouterGroups(config, router);
  router.renormalize = config.Bool(config.Spelling({"norm_topk_prob", "moe_renormalize"}), true);
  router.scale = static_cast<float>(config.Positive("routed_scaling_factor", default_scale));
  return router;
}

}  // namespace moiety
