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

// Grouped-query attention.
struct GqaConfig {
  int heads = 0;
  int kv_heads = 0;
  int head_cols = 0;
  int window = 0;  // 0: no sliding window.
  bool has_bias = false;
  float scale = 1;
};

// Multi-head latent attention.
struct MlaConfig {
  int heads = 0;
  int query_latent_cols = 0;  // 0: queries are not compressed.
  int latent_cols = 0;
  int nope_cols = 0;  // The part of a key that is expanded from the latent.
  int rope_cols = 0;  // The rotated part, which all heads share.
  int value_cols = 0;
  bool has_bias = false;
  float scale = 1;
};

// A model as properties. Only families/ knows models by name.
struct ModelConfig {
  std::string type;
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

  std::optional<ScaleBlock> fp8_block;
  bool declares_float32 =
      false;  // What config.json says of the weights. Only the tensors themselves are sure.
  std::vector<TokenId> end_tokens;

  int layers() const { return Count(experts_per_layer); }
  int heads() const {
    return std::visit([](const auto& kind) { return kind.heads; }, attention);
  }
};

// Reads config.json, and generation_config.json if there is one.
ModelConfig ReadModelConfig(const std::filesystem::path& folder);

}  // namespace moiety
