// The names that GGUF gives a model's tensors, and the ones that it joins. A few names mean different tensors
// in different architectures, and the model's properties tell which.

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "model/families/families.h"
#include "model/families/gguf_translation.h"

namespace moiety {
namespace {

// Renamings of a layer's tensors. Each side starts after a dot.
using LayerNames = std::initializer_list<std::pair<const char*, const char*>>;

constexpr LayerNames kGgufCommonNames = {
    {"indexer.attn_k.", "self_attn.indexer.wk."},  // Before attn_k, which it contains.
    {"attn_norm.", "input_layernorm."},
    {"attn_q.", "self_attn.q_proj."},
    {"attn_k.", "self_attn.k_proj."},
    {"attn_v.", "self_attn.v_proj."},
    {"attn_output.", "self_attn.o_proj."},
    {"indexer.attn_q_b.", "self_attn.indexer.wq_b."},
    {"indexer.proj.", "self_attn.indexer.weights_proj."},
    {"ffn_gate_inp.", "mlp.gate."},
    {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias"},
    {"ffn_gate_tid2eid.weight", "mlp.gate.tid2eid"},
    {"ffn_gate_inp_shexp.", "mlp.shared_expert_gate."},
    {"ffn_gate.", "mlp.gate_proj."},
    {"ffn_up.", "mlp.up_proj."},
    {"ffn_down.", "mlp.down_proj."},
    {"ffn_gate_exps.", "mlp.experts.gate_proj."},
    {"ffn_up_exps.", "mlp.experts.up_proj."},
    {"ffn_gate_up_exps.", "mlp.experts.gate_up_proj."},
    {"ffn_down_exps.", "mlp.experts.down_proj."},
    {"ffn_gate_shexp.", "mlp.shared_experts.gate_proj."},
    {"ffn_up_shexp.", "mlp.shared_experts.up_proj."},
    {"ffn_down_shexp.", "mlp.shared_experts.down_proj."},
};

constexpr LayerNames kGgufGqaNames = {
    {"attn_q_norm.", "self_attn.q_norm."},
    {"attn_k_norm.", "self_attn.k_norm."},
    {"attn_sinks.weight", "self_attn.sinks"},
    {"indexer.q_proj.", "self_attn.indexer.q_proj."},
    {"indexer.k_proj.", "self_attn.indexer.k_proj."},
    {"indexer.q_norm.", "self_attn.indexer.q_layernorm."},
    {"indexer.k_norm.", "self_attn.indexer.k_layernorm."},
};

constexpr LayerNames kGgufMlaNames = {
    {"attn_q_a.", "self_attn.q_a_proj."},
    {"attn_q_a_norm.", "self_attn.q_a_layernorm."},
    {"attn_q_b.", "self_attn.q_b_proj."},
    {"attn_kv_a_mqa.", "self_attn.kv_a_proj_with_mqa."},
    {"attn_kv_a_norm.", "self_attn.kv_a_layernorm."},
    {"attn_kv_b.", "self_attn.kv_b_proj."},
    {"attn_k_b.", "self_attn.k_b_proj."},
    {"attn_v_b.", "self_attn.v_b_proj."},
    {"indexer.k_norm.", "self_attn.indexer.k_norm."},
    {"indexer_compressor_gate.weight", "self_attn.indexer.index_kpool_compress_gate"},
    {"indexer_compressor_ape.weight", "self_attn.indexer.index_kpool_compress_ape"},
};

constexpr LayerNames kGgufCompressedNames = {
    {"attn_q_a.", "self_attn.wq_a."},
    {"attn_q_a_norm.", "self_attn.q_norm."},
    {"attn_q_b.", "self_attn.wq_b."},
    {"attn_kv.", "self_attn.wkv."},
    {"attn_kv_a_norm.", "self_attn.kv_norm."},
    {"attn_output_a.", "self_attn.wo_a."},
    {"attn_output_b.", "self_attn.wo_b."},
    {"attn_sinks.weight", "self_attn.attn_sink"},
    {"attn_compressor_kv.", "self_attn.compressor.wkv."},
    {"attn_compressor_gate.", "self_attn.compressor.wgate."},
    {"attn_compressor_norm.", "self_attn.compressor.norm."},
    {"attn_compressor_ape.weight", "self_attn.compressor.ape"},
    {"indexer_compressor_kv.", "self_attn.indexer.compressor.wkv."},
    {"indexer_compressor_gate.", "self_attn.indexer.compressor.wgate."},
    {"indexer_compressor_norm.", "self_attn.indexer.compressor.norm."},
    {"indexer_compressor_ape.weight", "self_attn.indexer.compressor.ape"},
};

constexpr LayerNames kGgufDeltaNetNames = {
    {"attn_qkv.", "linear_attn.in_proj_qkv."},
    {"attn_gate.", "linear_attn.in_proj_z."},
    {"ssm_in.", "linear_attn.in_proj_qkvz."},
    {"ssm_beta.", "linear_attn.in_proj_b."},
    {"ssm_alpha.", "linear_attn.in_proj_a."},
    {"ssm_ba.", "linear_attn.in_proj_ba."},
    {"ssm_conv1d.", "linear_attn.conv1d."},
    {"ssm_dt.bias", "linear_attn.dt_bias"},
    {"ssm_a", "linear_attn.A_log"},  // After ssm_alpha, which starts with it.
    {"ssm_norm.", "linear_attn.norm."},
    {"ssm_out.", "linear_attn.out_proj."},
};

constexpr LayerNames kGgufKdaNames = {
    {"ssm_conv1d_q.", "self_attn.q_conv1d."}, {"ssm_conv1d_k.", "self_attn.k_conv1d."},
    {"ssm_conv1d_v.", "self_attn.v_conv1d."}, {"ssm_beta.", "self_attn.b_proj."},
    {"ssm_f_a.", "self_attn.f_a_proj."},      {"ssm_f_b.", "self_attn.f_b_proj."},
    {"ssm_g_a.", "self_attn.g_a_proj."},      {"ssm_g_b.", "self_attn.g_b_proj."},
    {"ssm_dt.bias", "self_attn.dt_bias"},     {"ssm_a", "self_attn.A_log"},
    {"ssm_norm.", "self_attn.o_norm."},
};

constexpr LayerNames kGgufSandwichNames = {
    {"post_attention_norm.", "post_attention_layernorm."},
    {"ffn_norm.", "pre_feedforward_layernorm."},
    {"pre_ffw_norm_2.", "pre_feedforward_layernorm_2."},
    {"post_ffw_norm.", "post_feedforward_layernorm."},
    {"post_ffw_norm_1.", "post_feedforward_layernorm_1."},
    {"post_ffw_norm_2.", "post_feedforward_layernorm_2."},
    {"layer_output_scale.weight", "layer_scalar"},
    {"ffn_gate_inp.scale", "router.scale"},
    {"ffn_down_exps.scale", "router.per_expert_scale"},
};

constexpr LayerNames kGgufNgramNames = {
    {"ple_key.", "ple.key_proj."},        {"ple_value.", "ple.value_proj."},
    {"ple_norm_key.", "ple.norm_key."},   {"ple_norm_query.", "ple.norm_query."},
    {"ple_norm_conv.", "ple.norm_conv."}, {"ple_conv1d.", "ple.conv1d."},
};

// The MTP head's tensors apart from its block's, after "nextn.".
constexpr NamePrefixes kGgufMtpNames = {
    {"enorm.", "enorm."},
    {"hnorm.", "hnorm."},
    {"eh_proj.", "eh_proj."},
    {"embed_tokens.", "embed_tokens."},
    {"shared_head_head.", "shared_head.head."},
    {"shared_head_norm.", "shared_head.norm."},
    {"hc_head_norm.", "shared_head.hyper_connection_mixer.hc_norm."},
    {"hc_head_down.", "shared_head.hyper_connection_mixer.input_mix_weight_down."},
    {"hc_head_up.", "shared_head.hyper_connection_mixer.input_mix_weight_up."},
};

template <class Config>
const Config* FirstMixer(const ModelConfig& model) {
  for (const LayerSpec& spec : model.specs) {
    if (const Config* config = std::get_if<Config>(&spec.mixer)) return config;
  }
  return nullptr;
}

// The links of several residual streams: those of a layer's two sublayers, and the head's.
void AddStreamRenamings(ResidualConfig::Kind kind, std::vector<Storage::Renaming>& renamings) {
  const auto add = [&](const char* stored, const char* of_mixer, const char* of_ffn, const char* of_head,
                       const char* usual) {
    renamings.push_back({fmt::format(".hc_attn_{}", stored), fmt::format(".{}{}", of_mixer, usual)});
    renamings.push_back({fmt::format(".hc_ffn_{}", stored), fmt::format(".{}{}", of_ffn, usual)});
    renamings.push_back({fmt::format("^output_hc_{}", stored), fmt::format("model.{}{}", of_head, usual)});
  };
  if (kind == ResidualConfig::Kind::kHyper) {
    for (const auto& [stored, usual] :
         LayerNames{{"fn.weight", "fn"}, {"base.weight", "base"}, {"scale.weight", "scale"}})
      add(stored, "hc_attn_", "hc_ffn_", "hc_head_", usual);
  }
  if (kind == ResidualConfig::Kind::kGated) {
    for (const auto& [stored, usual] : LayerNames{{"norm.", "hc_norm."},
                                                  {"down.", "input_mix_weight_down."},
                                                  {"up.", "input_mix_weight_up."},
                                                  {"inject.", "block_inject_weight."}})
      add(stored, "attn_hyper_connection.", "mlp_hyper_connection.", "hyper_connection_mixer.", usual);
  }
}

std::vector<Storage::Renaming> GgufRenamings(const GgufTranslation& file, const ModelConfig& model) {
  std::vector<Storage::Renaming> renamings = {{"^blk.", "model.layers."},
                                              {"^token_embd.", "model.embed_tokens."},
                                              {"^output_norm.", "model.norm."},
                                              {"^output.", "lm_head."}};
  const auto add = [&](LayerNames names) {
    for (const auto& [stored, usual] : names)
      renamings.push_back({std::string(".") + stored, std::string(".") + usual});
  };
  if (model.residual.kind == ResidualConfig::Kind::kSandwich) {
    add(kGgufSandwichNames);
  } else {
    const bool is_post = file.AnyLayerHas("post_attention_norm.weight");
    add({{is_post ? "post_attention_norm." : "ffn_norm.", "post_attention_layernorm."}});
  }
  AddStreamRenamings(model.residual.kind, renamings);
  add(kGgufCommonNames);
  if (FirstMixer<GqaConfig>(model) != nullptr) add(kGgufGqaNames);
  if (FirstMixer<MlaConfig>(model) != nullptr) add(kGgufMlaNames);
  if (FirstMixer<CompressedConfig>(model) != nullptr) add(kGgufCompressedNames);
  if (const auto* delta = FirstMixer<DeltaConfig>(model))
    add(delta->form == DeltaConfig::Form::kLowRank ? kGgufKdaNames : kGgufDeltaNetNames);
  for (int layer = 0; layer < model.layers(); ++layer) {
    if (!model.specs[layer].ngrams) continue;
    add(kGgufNgramNames);
    const std::string table = model.moe.Prefix(layer) + "ple.ple_embedding.ngram_embedding.";
    renamings.push_back({"^per_layer_token_embd.scale", table + "weight_scale"});
    renamings.push_back({"^per_layer_token_embd.", table});
  }
  return renamings;
}

// Records which of a layer's matrices, and their biases, the file has joined.
void AddFusedRows(const GgufTranslation& file, int layer, const MixerConfig& mixer, ModelConfig& model) {
  const auto add = [&](const char* whole, std::initializer_list<std::pair<const char*, int>> parts) {
    for (const char* kind : {"weight", "bias"}) {
      const auto name = [&](const char* module) { return fmt::format("blk.{}.{}.{}", layer, module, kind); };
      if (!file.HasTensor(name(whole))) continue;
      int all_rows = 0;
      for (const auto& [module, rows] : parts) all_rows += rows;
      int first = 0;
      for (const auto& [module, rows] : parts) {
        model.storage.fused[model.storage.UsualName(name(module))] = {name(whole), {first, rows}, all_rows};
        first += rows;
      }
    }
  };
  if (const auto* gqa = std::get_if<GqaConfig>(&mixer)) {
    const int queries = gqa->heads * gqa->head_cols * (gqa->has_output_gate ? 2 : 1);
    const int keys = gqa->kv_heads * gqa->head_cols;
    add("attn_qkv", {{"attn_q", queries}, {"attn_k", keys}, {"attn_v", keys}});
  }
  if (const auto* delta = std::get_if<DeltaConfig>(&mixer)) {
    const int keys = delta->key_heads * delta->key_cols;
    const int values = delta->value_heads * delta->value_cols;
    if (delta->form == DeltaConfig::Form::kLowRank)
      add("attn_qkv", {{"attn_q", keys}, {"attn_k", keys}, {"attn_v", values}});
    add("attn_qkv_gate", {{"attn_qkv", 2 * keys + values}, {"attn_gate", values}});
    add("ssm_beta_alpha", {{"ssm_beta", delta->value_heads}, {"ssm_alpha", delta->value_heads}});
  }
  if (const ResidualConfig& residual = model.residual; residual.kind == ResidualConfig::Kind::kGated) {
    add("hc_attn_down_inject", {{"hc_attn_down", residual.gate_rank}, {"hc_attn_inject", residual.streams}});
    add("hc_ffn_down_inject", {{"hc_ffn_down", residual.gate_rank}, {"hc_ffn_inject", residual.streams}});
  }
}

// Returns the tensors that cannot change the result, though nothing reads them.
std::vector<std::string> SpareGgufTensors(const ModelConfig& model) {
  // Scales for quantised activations, the routing of image tokens, and copies of attn_kv_b's parts.
  std::vector<std::string> spare = {".input_scale", ".exp_probs_b_vl.", ".attn_k_b.", ".attn_v_b."};
  for (int layer = 0; layer < model.layers(); ++layer) {
    const IndexerConfig* indexer = model.specs[layer].indexer();
    if (indexer != nullptr && indexer->keys == IndexerConfig::Keys::kShared)
      spare.push_back(fmt::format("blk.{}.indexer", layer));
  }
  for (const int layer : model.moe.hashed_layers) spare.push_back(fmt::format("blk.{}.exp_probs_b.", layer));
  return spare;
}

}  // namespace

void SetGgufStorage(const GgufTranslation& file, ModelConfig& model) {
  model.storage = {.renamings = GgufRenamings(file, model), .spare_tensors = SpareGgufTensors(model)};
  model.norm_offset = 0;  // The converter has added it.
  for (int layer = 0; layer < model.layers(); ++layer) {
    AddFusedRows(file, layer, model.specs[layer].mixer, model);
    if (auto* delta = std::get_if<DeltaConfig>(&model.specs[layer].mixer)) delta->negates_rates = true;
  }
  if (std::optional<MtpConfig>& mtp = model.mtp) {
    mtp->renamings = MtpRenamings(model, model.moe.Prefix(model.layers()) + "nextn.", kGgufMtpNames);
    mtp->has_two_projections = false;  // The converter has joined them.
    AddFusedRows(file, model.layers(), mtp->block.mixer, model);
  }
  model.moe.interleaved = model.moe.transposed = false;
  model.moe.namings = {
      {.experts = FfnNames::Projections("mlp.experts.")},
      {.experts = {"mlp.experts.gate_up_proj.weight", "", "mlp.experts.down_proj.weight"}},
      // The first files of Mixtral have a tensor for each expert.
      {.experts = {"mlp.gate_proj.{}.weight", "mlp.up_proj.{}.weight", "mlp.down_proj.{}.weight"}}};
}

}  // namespace moiety
