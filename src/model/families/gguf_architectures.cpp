// The keys of each GGUF architecture, as the settings of its family.
//
// An absent key means what it means to llama.cpp, which is often not what the family assumes of a
// config.json. Biases and optional norms have no keys: their tensors are there or not.

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "model/families/families.h"
#include "model/families/gguf_keys.h"

namespace moiety {
namespace {

constexpr char kRopeDivisors[] = "rope_freqs.weight";

// Reads a family whose query and key rows the converter reorders, from RoPE's halves to its pairs.
ModelConfig ReadPermuted(GgufTranslation& file, std::string_view model_type) {
  TranslateExpertWidth(file);
  TranslatePlainRouter(file, /*renormalizes=*/true);
  ModelConfig model = file.Read(model_type);
  model.ropes.front().style = RopeStyle::kPairs;
  if (file.HasTensor(kRopeDivisors)) model.ropes.front().divisors = kRopeDivisors;
  return model;
}

ModelConfig ReadGgufMixtral(GgufTranslation& file) {
  TranslateDecoder(file);
  TranslateGqa(file);
  file.Copy("sliding_window", "attention.sliding_window");
  return ReadPermuted(file, "mixtral");
}

ModelConfig ReadGgufGranite(GgufTranslation& file) {
  TranslateDecoder(file);
  file.Copy("attention_multiplier", "attention.scale", 1 / std::sqrt(std::max(1, TranslateGqa(file))));
  file.Copy("embedding_multiplier", "embedding_scale");
  file.Copy("residual_multiplier", "residual_scale");
  file.Copy("logits_scaling", "logit_scale");
  file.Expect("rope.scaling.finetuned", 1);  // Granite's files use this key to turn RoPE off.
  return ReadPermuted(file, "granitemoe");
}

ModelConfig ReadGgufOlmoe(GgufTranslation& file) {
  TranslateDecoder(file);
  TranslateGqa(file);
  TranslateExpertWidth(file);
  TranslatePlainRouter(file, file.Number("expert_weights_norm") == 1);
  file.Copy("clip_qkv", "attention.clamp_kqv");
  return file.Read("olmoe");
}

ModelConfig ReadGgufGptOss(GgufTranslation& file) {
  TranslateDecoder(file);
  TranslateGqa(file);
  TranslateExpertWidth(file);
  TranslatePlainRouter(file, /*renormalizes=*/true);
  file.Copy("sliding_window", "attention.sliding_window");
  file.Copy("rope_scaling.truncate", "rope.scaling.yarn_truncate", 0);  // The model is older than the key.
  return file.Read("gpt_oss");
}

ModelConfig ReadGgufMiniMax(GgufTranslation& file) {
  TranslateDecoder(file);
  TranslateGqa(file);
  TranslateExpertWidth(file);
  TranslateRouter(file, kSigmoidGating, /*renormalizes=*/true);
  return file.Read("minimax_m2");
}

void TranslateQwen(GgufTranslation& file, bool renormalizes, bool has_shared_expert) {
  TranslateDecoder(file);
  TranslateGqa(file);
  TranslateDenseLayers(file);
  TranslatePlainRouter(file, file.Number("expert_weights_norm").value_or(Flag(renormalizes)) != 0);
  // The oldest files have only the dense width, which is also the shared expert's.
  const std::optional<double> dense = file.Number("feed_forward_length");
  if (const double chosen = file.Number("expert_used_count").value_or(0); dense && chosen > 0)
    file.Copy("moe_intermediate_size", "expert_feed_forward_length", std::floor(*dense / chosen));
  file.Copy("shared_expert_intermediate_size", "expert_shared_feed_forward_length", dense);
  if (!has_shared_expert) file.Expect("expert_shared_feed_forward_length", 0);
}

ModelConfig ReadGgufQwen2(GgufTranslation& file) {
  TranslateQwen(file, /*renormalizes=*/false, /*has_shared_expert=*/true);
  return file.Read("qwen2_moe");
}

ModelConfig ReadGgufQwen3(GgufTranslation& file) {
  TranslateQwen(file, /*renormalizes=*/true, /*has_shared_expert=*/false);
  return file.Read("qwen3_moe");
}

ModelConfig ReadGgufDeltaNet(GgufTranslation& file, std::string_view model_type, DeltaConfig::Form form) {
  TranslateQwen(file, /*renormalizes=*/true, /*has_shared_expert=*/true);
  file.Copy("linear_num_key_heads", "ssm.group_count");
  file.Copy("linear_num_value_heads", "ssm.time_step_rank");
  file.Copy("linear_key_head_dim", "ssm.state_size");
  file.Copy("linear_conv_kernel_dim", "ssm.conv_kernel");
  const int heads = file.Int("ssm.time_step_rank", kHeadCounts);
  const int values = file.Int("ssm.inner_size", {heads, heads * kDeltaWidths.max});
  if (values % heads != 0) file.Reject("ssm.inner_size", fmt::format("the {} heads must divide it", heads));
  file.Set("linear_value_head_dim", 1.0 * values / heads, "ssm.inner_size");
  file.Copy("full_attention_interval", "full_attention_interval");
  if (constexpr std::string_view kKey = "attention.recurrent_layers"; file.Has(kKey)) {
    const std::vector<double> linear = file.ByLayer(kKey);
    file.SetByLayer(
        "layer_types", "linear_attention", "full_attention", [&](int layer) { return linear[layer] != 0; },
        kKey);
  }
  ModelConfig model = file.Read(model_type);
  for (LayerSpec& spec : model.specs) {
    if (auto* delta = std::get_if<DeltaConfig>(&spec.mixer)) {
      delta->form = form;
      delta->cycles_key_heads = form == DeltaConfig::Form::kSplit;
    }
  }
  return model;
}

ModelConfig ReadGgufQwen3Next(GgufTranslation& file) {
  const bool is_old = file.AnyLayerHas("ssm_in.weight");
  return ReadGgufDeltaNet(file, "qwen3_next",
                          is_old ? DeltaConfig::Form::kByHead : DeltaConfig::Form::kMixed);
}

ModelConfig ReadGgufQwen35(GgufTranslation& file) {
  return ReadGgufDeltaNet(file, "qwen3_5_moe_text", DeltaConfig::Form::kSplit);
}

void TranslateNgrams(GgufTranslation& file) {
  const std::vector<double> layers = file.List("ple.layers");
  if (layers.empty()) return;
  if (layers.size() > 1) file.Reject("ple.layers", "a file has the n-gram table of only one layer");
  file.Set("ple_layer_ids", layers.front() + 1, "ple.layers");
  file.Copy("ngram_size", "ple.ngram_size");
  file.Copy("heads_per_ngram", "ple.heads_per_ngram");
  file.Copy("ple_conv_kernel_size", "ple.conv_kernel");
  file.Copy("eos_token_id", "ple.eos_token_id");
  const double heads =
      (file.Int("ple.ngram_size", kWidths) - 1.0) * file.Int("ple.heads_per_ngram", kHeadCounts);
  constexpr std::string_view kWidthKey = "embedding_length_per_layer_input";
  file.Set("ple_embed_dim", heads * file.Int(kWidthKey, kWidths), kWidthKey);
  file.Pass({"ple.image_token_id"});
}

void ReadHashConstants(GgufTranslation& file, NgramConfig& ngrams) {
  const auto read = [&](std::string_view key, int count, std::int64_t least, std::int64_t most) {
    std::vector<std::int64_t> values = file.LongInts(key);
    if (Count(values) != count || std::ranges::min(values) < least || std::ranges::max(values) > most)
      file.Reject(key, fmt::format("it must have {} integers from {} to {}", count, least, most));
    return values;
  };
  ngrams.multipliers = read("ple.layer_multipliers", ngrams.longest, INT64_MIN, INT64_MAX);
  ngrams.head_rows = read("ple.head_vocab_sizes", ngrams.heads(), 1, NgramConfig::kMostRows);
  ngrams.head_offsets = read("ple.head_offsets", ngrams.heads(), 0, NgramConfig::kMostRows);
}

ModelConfig ReadGgufQwen4(GgufTranslation& file) {
  file.Set("output_gate_type", "sigmoid");
  file.Copy("hc_count", "hyper_connection.count");
  file.Copy("hc_lowrank", "hyper_connection.low_rank");
  file.Copy("indexer_n_heads", "attention.indexer.head_count");
  file.Copy("indexer_head_dim", "attention.indexer.key_length");
  file.Copy("indexer_budget", "attention.indexer.top_k");
  constexpr std::string_view kRatiosKey = "attention.compress_ratios";
  const std::vector<double> ratios = file.ByLayer(kRatiosKey);
  file.Set("indexer_compress_ratio", std::ranges::max(ratios), kRatiosKey);
  TranslateNgrams(file);
  ModelConfig model = ReadGgufDeltaNet(file, "qwen4_exp_text", DeltaConfig::Form::kSplit);
  for (int layer = 0; layer < model.layers(); ++layer) {
    LayerSpec& spec = model.specs[layer];
    if (spec.indexer() != nullptr && ratios[layer] != spec.indexer()->ratio)
      file.Reject(kRatiosKey, "every layer with attention must have the same ratio");
    if (spec.ngrams) ReadHashConstants(file, *spec.ngrams);
  }
  return model;
}

// For the families whose experts are DeepSeek-V3's.
void TranslateDeepSeekExperts(GgufTranslation& file, GatingFunction usual, bool renormalizes = false) {
  TranslateDecoder(file);
  TranslateRouter(file, usual, renormalizes);
  TranslateSharedExperts(file);
  TranslateDenseLayers(file);
}

ModelConfig ReadGgufGlm4(GgufTranslation& file) {
  TranslateDeepSeekExperts(file, kSigmoidGating);
  TranslateGqa(file);
  file.Set("use_qk_norm", Flag(file.AnyLayerHas("attn_q_norm.weight")));
  return file.Read("glm4_moe");
}

// One architecture covers DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash, which differ only in their routers.
void TranslateDeepSeek(GgufTranslation& file) {
  // GLM-4.7-Flash's files do not name their scoring. Every model with a correction bias has sigmoid scores.
  const bool has_bias = file.AnyLayerHas("exp_probs_b.bias");
  TranslateDeepSeekExperts(file, has_bias ? kSigmoidGating : kSoftmaxGating);
  file.Set("topk_method", has_bias ? "noaux_tc" : "group_limited_greedy");
  TranslateMla(file);
}

ModelConfig ReadGgufDeepSeek2(GgufTranslation& file) {
  TranslateDeepSeek(file);
  return file.Read("deepseek_v3");
}

ModelConfig ReadGgufDeepSeek32(GgufTranslation& file) {
  TranslateDeepSeek(file);
  TranslateIndexer(file);
  return file.Read("deepseek_v32");
}

ModelConfig ReadGgufGlmDsa(GgufTranslation& file) {
  TranslateDeepSeekExperts(file, kSigmoidGating);
  TranslateMla(file);
  TranslateIndexer(file);
  // GLM-5.2's first files do not list the layers that share an indexer. Its context tells it from GLM-5.
  if (!file.Has("attention.indexer.types") && file.Number("context_length") >= 1 << 20) {
    file.Set("index_topk_freq", 4.0);
    file.Set("index_skip_topk_offset", 3.0);
  } else {
    TranslateSharedIndexers(file);
  }
  return file.Read("glm_moe_dsa");
}

// KDA has as many heads as the MLA beside it, and its layers have no KV heads.
void TranslateKda(GgufTranslation& file) {
  file.Copy("linear_num_heads", "attention.head_count");
  file.Copy("linear_head_dim", "kda.head_dim");
  file.Copy("linear_conv_kernel_dim", "ssm.conv_kernel");
  const std::vector<double> kv_heads = file.ByLayer("attention.head_count_kv");
  file.SetByLayer(
      "layer_types", "linear_attention", "full_attention", [&](int layer) { return kv_heads[layer] == 0; },
      "attention.head_count_kv");
}

ModelConfig ReadGgufKimiLinear(GgufTranslation& file) {
  TranslateDeepSeekExperts(file, kSigmoidGating, /*renormalizes=*/true);
  TranslateMla(file);
  TranslateKda(file);
  return file.Read("kimi_linear");
}

ModelConfig ReadGgufGlm5Next(GgufTranslation& file) {
  TranslateDeepSeekExperts(file, kSigmoidGating);
  TranslateSwigluLimit(file);
  TranslateHyperConnections(file);
  TranslateMla(file);
  TranslateIndexer(file);
  TranslateSharedIndexers(file);
  file.Copy("index_kpool", "attention.indexer.kpool", 0);
  file.Expect("attention.indexer.kpool_select_tail", 1);
  file.Expect("attention.layer_norm_epsilon", 1e-6);  // Of the indexer's keys.
  TranslateKda(file);
  file.Copy("linear_lower_bound", "kda.gate_lower_bound");
  return file.Read("glm5_next_text");
}

ModelConfig ReadGgufDeepSeek4(GgufTranslation& file) {
  // Some files have the key for multi-token prediction, but neither have its layers nor count them.
  if (!file.HasTensor(file.layers(), "nextn.eh_proj.weight") &&
      file.HasTensor(file.layers(), "attn_kv.weight"))
    file.set_layers(file.Int("block_count", kWidths));
  TranslateDecoder(file);
  TranslateRouter(file, kSqrtSoftplusGating, /*renormalizes=*/true);
  file.Expect("expert_weights_norm", 1);
  file.Expect("expert_group_count", 1);
  file.Expect("leading_dense_block_count", 0);
  TranslateSharedExperts(file);
  TranslateSwigluLimit(file);
  file.Copy("num_hash_layers", "hash_layer_count", 0);
  TranslateHyperConnections(file);

  TranslateRope(file);
  file.Copy("compress_rope_theta", "attention.compress_rope_freq_base");
  file.Copy("qk_rope_head_dim", "rope.dimension_count");
  file.Copy("num_key_value_heads", "attention.head_count_kv");
  file.Copy("head_dim", "attention.key_length");
  file.Expect("attention.value_length", file.Int("attention.key_length", kHeadWidths));
  file.Copy("q_lora_rank", "attention.q_lora_rank");
  file.Copy("o_groups", "attention.output_group_count");
  file.Copy("o_lora_rank", "attention.output_lora_rank");
  file.Copy("sliding_window", "attention.sliding_window");
  file.Set("compress_ratios", file.ByLayer("attention.compress_ratios"), "attention.compress_ratios");
  TranslateIndexer(file);
  ModelConfig model = file.Read("deepseek_v4");
  model.mtp.reset();  // Only a file of its own has a name for the head's hc_head.
  return model;
}

ModelConfig ReadGgufGemma4(GgufTranslation& file) {
  TranslateDecoder(file);
  TranslatePlainRouter(file, /*renormalizes=*/true);
  file.Set("enable_moe_block", 1.0);
  file.Expect("embedding_length_per_layer_input", 0);
  file.Expect("attention.shared_kv_layers", 0);
  file.Copy("final_logit_softcapping", "final_logit_softcapping");
  file.Copy("sliding_window", "attention.sliding_window");
  file.Copy("head_dim", "attention.key_length_swa");
  // Both kinds of layer rotate whole heads. The tensor rope_freqs stops most of a full layer's frequencies.
  for (const std::string kind : {"", "_swa"}) {
    const int cols = file.Int("attention.key_length" + kind, kHeadWidths);
    file.Expect("attention.value_length" + kind, cols);
    file.Expect("rope.dimension_count" + kind, cols);
  }
  file.Copy("rope_parameters.full_attention.rope_theta", "rope.freq_base", 1e4);
  file.Copy("rope_parameters.sliding_attention.rope_theta", "rope.freq_base_swa", 1e4);

  constexpr std::string_view kPattern = "attention.sliding_window_pattern";
  constexpr std::string_view kKvHeads = "attention.head_count_kv";
  const std::vector<double> slides = file.ByLayer(kPattern);
  const std::vector<double> kv_heads = file.ByLayer(kKvHeads);
  if (slides.back() != 0) file.Reject(kPattern, "the last layer must be a full one");
  file.SetByLayer(
      "layer_types", "sliding_attention", "full_attention", [&](int layer) { return slides[layer] != 0; },
      kPattern);
  for (int layer = 0; layer < file.layers(); ++layer) {
    const std::string own = slides[layer] != 0 ? "" : fmt::format("per_layer_config.{}.", layer);
    file.Set(own + "num_key_value_heads", kv_heads[layer], kKvHeads);
    if (!own.empty()) file.Copy(own + "head_dim", "attention.key_length");
  }
  const int last = file.layers() - 1;
  file.Set("attention_k_eq_v",
           Flag(!file.HasTensor(last, "attn_v.weight") && !file.HasTensor(last, "attn_qkv.weight")));
  ModelConfig model = file.Read("gemma4_text");
  model.ropes.back().divisors = kRopeDivisors;
  return model;
}

constexpr auto kGgufArchitectures = std::to_array<GgufArchitecture>({
    {"deepseek2", ReadGgufDeepSeek2},
    {"deepseek32", ReadGgufDeepSeek32},
    {"deepseek4", ReadGgufDeepSeek4},
    {"gemma4", ReadGgufGemma4},
    {"glm-dsa", ReadGgufGlmDsa},
    {"glm4moe", ReadGgufGlm4},
    {"glm5-next", ReadGgufGlm5Next},
    {"gpt-oss", ReadGgufGptOss},
    {"granitemoe", ReadGgufGranite},
    {"kimi-linear", ReadGgufKimiLinear},
    {"llama", ReadGgufMixtral},
    {"minimax-m2", ReadGgufMiniMax},
    {"olmoe", ReadGgufOlmoe},
    {"qwen2moe", ReadGgufQwen2},
    {"qwen35moe", ReadGgufQwen35},
    {"qwen3moe", ReadGgufQwen3},
    {"qwen3next", ReadGgufQwen3Next},
    {"qwen4exp", ReadGgufQwen4},
});

}  // namespace

std::span<const GgufArchitecture> GgufArchitectures() { return kGgufArchitectures; }

}  // namespace moiety
