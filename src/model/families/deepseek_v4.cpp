// DeepSeek-V4: compressed attention, mHC, and experts that in the first layers a token's id chooses.

#include <algorithm>
#include <array>

#include "model/families/families.h"

namespace moiety {
namespace {

// The kinds of layer, as `layer_types` names them, and their ratios in `compress_ratios`.
const std::vector<std::string_view> kCompressions = {"sliding_attention", "compressed_sparse_attention",
                                                     "heavily_compressed_attention"};
constexpr std::array kUsualRatios = {0, 4, 128};

// Maps the published names, those that transformers saves, and those that it keeps in memory to one set.
std::vector<Storage::Renaming> V4Renamings() {
  return {{"^model.", ""},
          {"^head.", "lm_head."},
          {"^embed.", "embed_tokens."},
          {"^", "model."},
          {"^model.lm_head.", "lm_head."},
          {".attn.", ".self_attn."},
          {".attn_norm.", ".input_layernorm."},
          {".ffn_norm.", ".post_attention_layernorm."},
          {".self_attn.norm.", ".self_attn.kv_norm."},
          {".sinks", ".attn_sink"},
          {".q_a_proj.", ".wq_a."},
          {".q_a_norm.", ".q_norm."},
          {".q_b_proj.", ".wq_b."},
          {".kv_proj.", ".wkv."},
          {".o_a_proj.", ".wo_a."},
          {".o_b_proj.", ".wo_b."},
          {".compressor.indexer.scorer.", ".indexer."},
          {".compressor.indexer.wq_b.", ".indexer.wq_b."},
          {".compressor.indexer.", ".indexer.compressor."},
          {".compressor.gate_proj.", ".compressor.wgate."},
          {".compressor.kv_norm.", ".compressor.norm."},
          {".position_bias", ".ape"}};
}

void ReadV4Experts(const ConfigReader& config, ModelConfig& model) {
  MoeConfig& moe = model.moe;
  ReadSharedExperts(config, 1, moe);
  if (const double limit = config.Number("swiglu_limit", 10); limit > 0)
    moe.activation.limit = static_cast<float>(limit);
  moe.hashed_tokens = model.vocab_size;
  const int leading_hashed = config.Int("num_hash_layers", {0, kWidths.max}, 3);
  const std::vector<int> hashed =
      ReadLayerKinds(config, "mlp_layer_types", {"moe", "hash_moe"}, model.layers(),
                     [&](int layer) { return layer < leading_hashed; });
  for (int layer = 0; layer < model.layers(); ++layer) {
    if (hashed[layer] != 0) moe.hashed_layers.push_back(layer);
  }
  moe.namings.insert(moe.namings.begin(), {.router = "ffn.gate.weight",
                                           .experts = FfnNames::Numbered("ffn.experts.{}."),
                                           .shared = FfnNames::Numbered("ffn.shared_experts."),
                                           .correction_bias = "ffn.gate.bias",
                                           .hash_table = "ffn.gate.tid2eid"});
}

// Reads the RoPE of the layers without compression, which is never scaled, and then that of the others.
std::vector<RopeConfig> ReadV4Ropes(const ConfigReader& config, int head_cols) {
  const auto usual_cols =
      static_cast<int>(head_cols * std::min(config.Positive("partial_rotary_factor", 0.125), 1.0));
  const int cols = config.Int("qk_rope_head_dim", {2, head_cols}, usual_cols);
  if (cols == 0 || cols % 2 != 0) config.Reject("qk_rope_head_dim", "RoPE needs an even number of columns");
  const std::optional<ConfigReader> parameters =
      config.Object(config.Spelling({"rope_parameters", "rope_scaling"}));
  const bool is_nested = parameters && parameters->Has("compress");
  const std::optional<ConfigReader> plain = is_nested ? parameters->Object("main") : std::nullopt;
  const std::optional<ConfigReader> scaling = is_nested ? parameters->Object("compress") : parameters;
  const double theta = ReadTheta(config, 160000, "compress_rope_theta");
  std::vector<RopeConfig> ropes = {
      MakeRope(config, plain, cols, ReadTheta(plain.value_or(config), 1e4)),
      MakeRope(config, scaling, cols, is_nested && scaling ? ReadTheta(*scaling, theta) : theta)};
  if (!is_nested && scaling && !scaling->Has("attention_factor")) ropes.back().amplitude = 1;
  for (RopeConfig& rope : ropes) rope.style = RopeStyle::kPairs;
  return ropes;
}

void SetV4MtpHead(const CompressedConfig& attention, ModelConfig& model) {
  MtpConfig& mtp = SetMtpBlock(attention, model);
  mtp.takes_streams = mtp.has_two_projections = true;
  mtp.renamings = MtpRenamings(model, "model.mtp.0.",
                               {{"emb.tok_emb.", "embed_tokens."},
                                {"head.", "shared_head.head."},
                                {"norm.", "shared_head.norm."},
                                {"hc_head_", "shared_head.hc_head_"},
                                {"", ""}});
}

void ReadV4Attention(const ConfigReader& config, ModelConfig& model) {
  if (config.Int("num_key_value_heads", kHeadCounts, 1) != 1)
    config.Reject("num_key_value_heads", "it must be 1");
  const CompressedConfig window{.heads = config.Int("num_attention_heads", kHeadCounts),
                                .head_cols = config.Int("head_dim", kHeadWidths),
                                .query_latent_cols = config.Int("q_lora_rank", kWidths),
                                .output_groups = config.Int("o_groups", kHeadCounts),
                                .output_rank = config.Int("o_lora_rank", kWidths),
                                .window = config.Int("sliding_window", {1, kWindows.max})};
  if (window.heads % window.output_groups != 0)
    config.Reject("o_groups", "it must divide num_attention_heads");
  model.ropes = ReadV4Ropes(config, window.head_cols);
  // Later releases keep another kind of drafter, DSpark, under the MTP head's names.
  if (config.Number("dspark_block_size", 0) == 0) SetV4MtpHead(window, model);

  const std::vector<int> ratios = config.Ints("compress_ratios", {0, kRatios.max});
  const std::vector<int> kinds =
      ReadLayerKinds(config, "layer_types", kCompressions, model.layers(), [&](int layer) {
        const auto* ratio =
            layer < Count(ratios) ? std::ranges::find(kUsualRatios, ratios[layer]) : kUsualRatios.end();
        if (ratio == kUsualRatios.end())
          config.Reject("compress_ratios", "it must have 0, 4 or 128 for each layer");
        return static_cast<int>(ratio - kUsualRatios.begin());
      });
  const ConfigReader rates = config.Object("compress_rates").value_or(config);
  for (int layer = 0; layer < model.layers(); ++layer) {
    const int kind = kinds[layer];
    CompressedConfig& attention = model.specs[layer].mixer.emplace<CompressedConfig>(window);
    if (kind == 0) continue;
    model.specs[layer].rope = 1;
    attention.ratio = rates.Int(kCompressions[kind], kRatios, kUsualRatios.at(kind));
    if (kind != 1) continue;
    IndexerConfig& indexer =
        attention.indexer.emplace(ReadIndexer(config, window.query_latent_cols, model.ropes.back().cols()));
    indexer.keys = IndexerConfig::Keys::kCompressed;
    indexer.ratio = attention.ratio;
    indexer.rope_style = RopeStyle::kPairs;
  }
}

}  // namespace

ModelConfig ReadDeepSeekV4(const ConfigReader& config) {
  RouterConfig router = ReadRouter(config);
  router.scoring = ReadScoring(config, "sqrtsoftplus");
  router.has_bias = router.renormalize = true;
  router.scale = static_cast<float>(config.Positive("routed_scaling_factor", 1.5));
  ModelConfig model = ReadDecoder(config, router, 1e-6);
  model.storage.renamings = V4Renamings();
  ReadHyperConnections(config, model);
  ReadV4Experts(config, model);
  ReadV4Attention(config, model);
  return model;
}

}  // namespace moiety
