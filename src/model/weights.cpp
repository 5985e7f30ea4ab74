#include "model/weights.h"

#include <algorithm>

#include "moe/ffn_weights.h"

namespace moiety {
namespace {

WeightSlice EmbeddingOf(const ModelConfig& config) {
  return WeightSlice::All("model.embed_tokens.weight", config.vocab_size, config.hidden);
}

WeightSlice HeadOf(const ModelConfig& config) {
  return WeightSlice::All("lm_head.weight", config.vocab_size, config.hidden);
}

}  // namespace

bool HasOwnHead(const ModelConfig& config, Checkpoint& checkpoint) {
  const WeightLoader loader(checkpoint, {});
  const WeightSlice embedding = EmbeddingOf(config);
  const WeightSlice head = HeadOf(config);
  return loader.HasMatrix(embedding.name) && loader.HasMatrix(head.name) &&
         !HaveEqualValues(StoredMatrix::Find(checkpoint, embedding), StoredMatrix::Find(checkpoint, head));
}

DecoderLayer::DecoderLayer(const ModelConfig& config, int layer, Split split, WeightLoader& loader) {
  const std::string prefix = config.moe.Prefix(layer);
  attention_norm = loader.LoadNorm(prefix + "input_layernorm.weight", config.hidden, config.norm_epsilon);
  attention = std::visit(
      [&](const auto& kind) {
        return LoadAttention(kind, {config, layer, split}, loader);
      },
      config.attention);
  ffn_norm = loader.LoadNorm(prefix + "post_attention_layernorm.weight", config.hidden, config.norm_epsilon);
  if (config.experts_per_layer[layer] > 0) {
    ffn.emplace<MoeLayer>(config.moe, layer, split, loader);
  } else {
    ffn = LoadDenseFfn(loader, config.moe, layer, FfnNames::Projections("mlp."), config.dense_width, split);
  }
}

ModelWeights::ModelWeights(const ModelConfig& config, const ModelShare& own, WeightLoader& loader)
    : share(own),
      first_stage(own.layers.first == 0),
      last_stage(own.layers.end() == config.layers()),
      vocabulary(own.split.Of(config.vocab_size)) {
  const WeightSlice embedding_rows = EmbeddingOf(config).Rows(vocabulary);
  const WeightSlice head_rows = HeadOf(config).Rows(vocabulary);
  if (config.tied_embeddings) {
    // A checkpoint may keep either one of two tied tensors.
    const bool only_head = !loader.HasMatrix(embedding_rows.name) && loader.HasMatrix(head_rows.name);
    if (first_stage || last_stage)
      embedding = head = loader.LoadTable(only_head ? head_rows : embedding_rows, /*quantized=*/true);
  } else {
    // A step reads one row per token, so quantising the table would gain no speed.
    if (first_stage) embedding = loader.LoadTable(embedding_rows, /*quantized=*/false);
    if (last_stage) head = loader.Load(head_rows);
  }
  for (int layer = own.layers.first; layer < own.layers.end(); ++layer) {
    layers.emplace_back(config, layer, own.split, loader);
  }
  if (last_stage) {
    // Folding the logit divisor into the norm's gain spares a pass over the logits.
    final_norm = {loader.LoadVector("model.norm.weight", config.hidden, {}, 1 / config.logit_divisor),
                  config.norm_epsilon};
  }
}

std::int64_t ModelWeights::AttentionScratchBytes(int tokens) const {
  std::int64_t bytes = 0;
  for (const DecoderLayer& layer : layers) bytes = std::max(bytes, layer.attention->ScratchBytes(tokens));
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
