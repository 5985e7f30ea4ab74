#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "model/rope.h"
#include "moe/moe_config.h"
#include "moiety/request.h"

namespace moiety {

// An RMSNorm of the queries and of the keys, before they are rotated.
enum class QueryKeyNorm { kNone, kPerHead, kOverAllHeads };

// The settings of grouped-query attention.
struct GqaConfig {
  int heads = 0;
  int kv_heads = 0;
  int head_cols = 0;
  std::vector<int> windows;  // By layer. 0: no sliding window.
  bool has_input_bias = false;
  bool has_output_bias = false;
  bool has_sinks = false;
  QueryKeyNorm norm = QueryKeyNorm::kNone;
  std::optional<float> limit;  // Queries, keys and values are clamped to this magnitude.
  float scale = 1;
};

// The settings of sparse attention's indexer: a query attends only to its `top_k` best-ranked positions.
struct IndexerConfig {
  int heads = 0;
  int head_cols = 0;
  int top_k = 0;
};

// The settings of multi-head latent attention (MLA).
struct MlaConfig {
  int heads = 0;
  int query_latent_cols = 0;  // 0: queries are not compressed.
  int latent_cols = 0;
  int nope_cols = 0;  // The part of a key that is expanded from the latent.
  int rope_cols = 0;  // The rotary part of a key, which all heads share.
  int value_cols = 0;
  bool has_bias = false;
  float scale = 1;
  std::optional<IndexerConfig> indexer;
};

// A model's architecture, described by properties. Only families/ knows models by name.
struct ModelConfig {
  std::string type;
  bool only_moe_layers = false;  // Only the model's MoE layers are supported and described here.
  int vocab_size = 0;
  int hidden = 0;
  int max_positions = 0;
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  float embedding_scale = 1;
  float residual_scale = 1;  // Multiplies what each block adds.
  float logit_divisor = 1;

  std::variant<GqaConfig, MlaConfig> attention;
  RopeConfig rope;

  MoeConfig moe;
  std::vector<int> experts_per_layer;  // 0 for a dense layer.
  int dense_width = 0;

  Storage storage;
  std::vector<TokenId> end_tokens;

  int layers() const { return Count(experts_per_layer); }
  // Whether prompt positions are computed in a way that rounds differently from generated ones.
  bool has_prompt_form() const { return std::holds_alternative<MlaConfig>(attention); }
  // Prompt positions from this one on are computed as generated ones are.
  int prompt_form_limit() const {
    const auto* mla = std::get_if<MlaConfig>(&attention);
    return mla != nullptr && mla->indexer ? mla->indexer->top_k : max_positions;
  }
  int heads() const {
    return std::visit([](const auto& kind) { return kind.heads; }, attention);
  }
};

// Reads config.json, and generation_config.json if there is one.
ModelConfig ReadModelConfig(const std::filesystem::path& folder);

}  // namespace moiety
