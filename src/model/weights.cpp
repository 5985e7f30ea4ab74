#include "model/weights.h"

#include <algorithm>

namespace moiety {
namespace {

DecoderLayer LoadLayer(const ModelConfig& config, const ExpertShare& share, WeightLoader& loader) {
  const std::string prefix = fmt::format("model.layers.{}.", share.layer);
  DecoderLayer layer;
  layer.attention_norm =
      loader.LoadNorm(prefix + "input_layernorm.weight", config.hidden, config.norm_epsilon);
  layer.attention = std::visit(
      [&](const auto& attention) {
        return LoadAttention(attention, config.hidden, prefix + "self_attn.", loader);
      },
      config.attention);
  layer.ffn_norm =
      loader.LoadNorm(prefix + "post_attention_layernorm.weight", config.hidden, config.norm_epsilon);
  if (config.experts_per_layer[share.layer] > 0) {
    layer.ffn.emplace<MoeLayer>(config.moe, config.hidden, prefix, share, loader);
  } else {
    layer.ffn = LoadDenseFfn(loader, prefix + "mlp.", config.hidden, config.dense_width);
  }
  return layer;
}

}  // namespace

ModelWeights::ModelWeights(const ModelConfig& config, const Placement& placement, int rank,
                           WeightLoader& loader) {
  const std::string embedding_name = "model.embed_tokens.weight";
  const std::string head_name = "lm_head.weight";
  if (config.tied_embeddings) {
    // A writer keeps either one of two tied tensors.
    const bool only_head = !loader.Has(embedding_name) && loader.Has(head_name);
    embedding = head = loader.Load(only_head ? head_name : embedding_name, config.vocab_size, config.hidden);
  } else {
    // A step reads one row per token, so rounding the table would gain no speed.
    embedding = loader.LoadUnquantized(embedding_name, config.vocab_size, config.hidden);
    head = loader.Load(head_name, config.vocab_size, config.hidden);
  }
  for (int layer = 0; layer < Count(config.experts_per_layer); ++layer) {
    layers.push_back(LoadLayer(config, {placement, layer, rank}, loader));
  }
  final_norm = loader.LoadNorm("model.norm.weight", config.hidden, config.norm_epsilon);
}

std::int64_t ModelWeights::ScratchBytes(int tokens) const {
  std::int64_t bytes = 0;
  for (const DecoderLayer& layer : layers) {
    bytes = std::max(bytes, layer.attention->ScratchBytes(tokens));
    if (const auto* moe = std::get_if<MoeLayer>(&layer.ffn))
      bytes = std::max(bytes, moe->ScratchBytes(tokens));
  }
  return bytes;
}

std::int64_t ModelWeights::PageBytes(DType cache_type) const {
  std::int64_t bytes = 0;
  for (const DecoderLayer& layer : layers) {
    const CacheShape shape = layer.attention->cache_shape();
    bytes += SizeOf(cache_type) * kPageTokens * shape.heads * shape.cols;
  }
  return bytes;
}

}  // namespace moiety
