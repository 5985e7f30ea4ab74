// Qwen's MoE models. 1.5, 2 and 3 have grouped-query attention. 3-Next and 3.5 replace most of it with Gated
// DeltaNet, and gate the rest. 4 adds a gated residual, a pooled indexer and n-gram embeddings.

#include <algorithm>

#include "model/families/families.h"

namespace moiety {
namespace {

ModelConfig ReadQwen(const ConfigReader& config, bool renormalizes_by_default) {
  ModelConfig model = ReadDecoder(config, ReadRouter(config), 1e-6);
  model.moe.router.renormalize = config.Bool("norm_topk_prob", renormalizes_by_default);
  model.moe.width = config.Int("moe_intermediate_size", kWidths);
  const std::vector<int> dense = config.Ints("mlp_only_layers", {0, kWidths.max});
  const int period = config.Int("decoder_sparse_step", kWidths, 1);
  KeepExpertsWhere(
      config, [&](int layer) { return std::ranges::count(dense, layer) == 0 && (layer + 1) % period == 0; },
      model);
  return model;
}

void ReadGatedSharedExpert(const ConfigReader& config, MoeConfig& moe) {
  moe.shared_width = config.Int("shared_expert_intermediate_size", {0, kWidths.max});
  moe.gates_shared = true;
  for (MoeNames& names : moe.namings) names.shared = FfnNames::Projections("mlp.shared_expert.");
}

int ReadQwenWindow(const ConfigReader& config) {
  return config.Bool("use_sliding_window", false) ? config.Int("sliding_window", kWindows, 0) : 0;
}

GqaConfig ReadNormedGqa(const ConfigReader& config, const ModelConfig& model) {
  GqaConfig gqa = ReadGqa(config, model);
  gqa.has_input_bias = gqa.has_output_bias = config.Bool("attention_bias", false);
  gqa.norm = QueryKeyNorm::kPerHead;
  return gqa;
}

std::vector<Storage::Renaming> QwenMtpRenamings(const ModelConfig& model) {
  std::vector<Storage::Renaming> renamings =
      MtpRenamings(model, "mtp.",
                   {{"layers.0.", ""},
                    {"pre_fc_norm_embedding.", "enorm."},
                    {"pre_fc_norm_hidden.", "hnorm."},
                    {"fc.", "eh_proj."},
                    {"fc_embedding.", "e_proj."},
                    {"fc_hidden.", "h_proj."},
                    {"norm.", "shared_head.norm."},
                    {"hyper_connection_mixer.", "shared_head.hyper_connection_mixer."}});
  renamings.insert(renamings.begin(), {"^model.mtp.", "mtp."});
  return renamings;
}

ModelConfig ReadHybrid(const ConfigReader& config, DeltaConfig::Form form, double default_rotated_fraction) {
  ModelConfig model = ReadQwen(config, true);
  ReadGatedSharedExpert(config, model.moe);
  model.norm_offset = 1;

  GqaConfig gqa = ReadNormedGqa(config, model);
  gqa.has_output_gate = config.Bool("attn_output_gate", true);
  SetMixers(gqa, model);
  SetMtpBlock(gqa, model).renamings = QwenMtpRenamings(model);
  // For text, the three positions of multimodal RoPE are equal, and it is the plain one.
  model.ropes.front() = ReadRope(config, gqa.head_cols, 1e4, default_rotated_fraction);

  DeltaConfig delta{.form = form,
                    .key_heads = config.Int("linear_num_key_heads", kHeadCounts),
                    .value_heads = config.Int("linear_num_value_heads", kHeadCounts),
                    .key_cols = config.Int("linear_key_head_dim", kDeltaWidths),
                    .value_cols = config.Int("linear_value_head_dim", kDeltaWidths),
                    .taps = config.Int("linear_conv_kernel_dim", kTaps)};
  if (delta.value_heads % delta.key_heads != 0)
    config.Reject("linear_num_key_heads", "it must divide linear_num_value_heads");
  if (config.Choice("output_gate_type", {"silu", "swish", "sigmoid"}, "silu") == "sigmoid")
    delta.output_gate = Pointwise::Function::kSigmoid;
  const int period = config.Int("full_attention_interval", kWidths, 4);
  SetLinearMixers(config, delta, model, [&](int layer) { return (layer + 1) % period != 0; });
  return model;
}

IndexerConfig ReadMeanIndexer(const ConfigReader& config, int rope_cols) {
  if (config.Int("indexer_kv_heads", kHeadCounts, 1) != 1) config.Reject("indexer_kv_heads", "it must be 1");
  const int budget = config.Int("indexer_budget", kWidths, 2048);
  const int ratio = config.Int("indexer_compress_ratio", kRatios, 4);
  if (budget % ratio != 0) config.Reject("indexer_compress_ratio", "it must divide indexer_budget");
  return {.keys = IndexerConfig::Keys::kMean,
          .heads = config.Int("indexer_n_heads", kHeadCounts, 4),
          .head_cols = config.Int("indexer_head_dim", {rope_cols, kHeadWidths.max}),
          .top_k = budget / ratio,
          .ratio = ratio};
}

NgramConfig ReadNgrams(const ConfigReader& config, const ModelConfig& model) {
  const std::vector<int> end_tokens = config.Ints("eos_token_id", {0, model.vocab_size - 1});
  if (end_tokens.empty()) config.Reject("eos_token_id", "n-grams need it");
  NgramConfig ngrams{.longest = config.Int("ngram_size", {2, 8}, 3),
                     .heads_per_length = config.Int("heads_per_ngram", kHeadCounts, 8),
                     .rows_per_head = config.Int("ngram_vocab_size_base", {1, 1 << 30}, 20'000'000),
                     .taps = config.Int("ple_conv_kernel_size", kTaps, 4),
                     .separator = end_tokens.front()};
  const int cols = config.Int("ple_embed_dim", kWidths, model.hidden);
  if (cols % ngrams.heads() != 0) config.Reject("ple_embed_dim", "the n-grams' heads must divide it");
  ngrams.head_cols = cols / ngrams.heads();
  return ngrams;
}

}  // namespace

ModelConfig ReadQwen2Moe(const ConfigReader& config) {
  ModelConfig model = ReadQwen(config, false);
  ReadGatedSharedExpert(config, model.moe);
  GqaConfig gqa = ReadGqa(config, model);
  gqa.has_input_bias = config.Bool("qkv_bias", true);
  const int windowed = config.Int("max_window_layers", {0, kWidths.max}, 28);
  SetWindowedMixers(
      config, gqa, ReadQwenWindow(config), [&](int layer) { return layer % 2 == 0 && layer < windowed; },
      model);
  model.ropes.front() = ReadRope(config, gqa.head_cols, 1e4);
  return model;
}

ModelConfig ReadQwen3Moe(const ConfigReader& config) {
  ModelConfig model = ReadQwen(config, false);
  GqaConfig gqa = ReadNormedGqa(config, model);
  gqa.window = ReadQwenWindow(config);
  SetMixers(gqa, model);
  model.ropes.front() = ReadRope(config, gqa.head_cols, 1e4);
  return model;
}

ModelConfig ReadQwen3Next(const ConfigReader& config) {
  return ReadHybrid(config, DeltaConfig::Form::kByHead, 0.25);
}

ModelConfig ReadQwen35Moe(const ConfigReader& config) {
  return ReadHybrid(config, DeltaConfig::Form::kSplit, 0.25);
}

ModelConfig ReadQwen4(const ConfigReader& config) {
  ModelConfig model = ReadHybrid(config, DeltaConfig::Form::kSplit, 1);
  model.residual = {.kind = ResidualConfig::Kind::kGated,
                    .streams = config.Int("hc_count", {2, std::min(kMaxStreams, model.hidden)}, 4),
                    .gate_rank = config.Int("hc_lowrank", kWidths, 320)};
  const IndexerConfig indexer = ReadMeanIndexer(config, model.ropes.front().cols());
  for (LayerSpec& spec : model.specs) {
    if (auto* gqa = std::get_if<GqaConfig>(&spec.mixer)) gqa->indexer = indexer;
  }
  if (std::optional<MtpConfig>& mtp = model.mtp) {
    std::get<GqaConfig>(mtp->block.mixer).indexer = indexer;
    mtp->takes_streams = mtp->has_stream_gains = mtp->has_two_projections = true;
  }
  for (const int number : config.Ints("ple_layer_ids", {1, model.layers()}))
    model.specs[number - 1].ngrams = ReadNgrams(config, model);
  return model;
}

}  // namespace moiety
