#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "model/layer_spec.h"
#include "model/rope.h"
#include "moe/moe_config.h"
#include "moiety/request.h"

namespace moiety {

// How the sublayers read and write the residual.
struct ResidualConfig {
  enum class Kind {
    kPreNorm,   // One stream, with a norm before each sublayer.
    kSandwich,  // Also a norm after each sublayer, and a scale after each layer.
    kHyper,     // Manifold-constrained hyper-connections (mHC).
    kGated,     // Streams that a sublayer reads through a low-rank gate on each column.
  };

  Kind kind = Kind::kPreNorm;
  int streams = 1;
  float scale = 1;  // For kPreNorm: multiplies what each sublayer adds.
  // For kHyper.
  float epsilon = 0;
  int sinkhorn_iterations = 0;
  bool head_takes_mean = false;  // The LM head reads the streams' mean, and has no weights for them.
  int gate_rank = 0;             // For kGated.
};

// A model's architecture, described by properties. Only families/ knows models by name.
struct ModelConfig {
  std::string type;
  int vocab_size = 0;
  int hidden = 0;
  int max_positions = 0;
  float norm_epsilon = 0;
  float norm_offset = 0;  // Added to a norm's weights: 1 where they are stored as differences from 1.
  bool tied_embeddings = false;
  float embedding_scale = 1;
  bool scales_prompt_embeds = true;  // False where that scale is a part of the embedding table's module.
  float logit_divisor = 1;
  std::optional<float> logit_cap;  // Logits become cap * tanh(logit / cap).

  std::vector<LayerSpec> specs;  // By layer.
  std::vector<RopeConfig> ropes = {{}};
  ResidualConfig residual;
  MoeConfig moe;

  Storage storage;
  std::vector<TokenId> end_tokens;

  int layers() const { return Count(specs); }
  int residual_cols() const { return residual.streams * hidden; }
  std::vector<int> experts_per_layer() const;
  // Returns whether prompt positions are computed in a way that rounds differently from generated ones.
  bool has_prompt_form() const;
  // Returns the position from which on a prompt is computed as generated positions are.
  int prompt_form_limit() const;
  // Returns how many tokens before a position the layers read.
  int lookback() const;
  // Returns whether a layer reads the tokens' ids, for which embeddings cannot stand in.
  bool reads_token_ids() const { return lookback() > 0 || !moe.hashed_layers.empty(); }
  // Returns the most tensor-parallel slices that every mixer can be cut into.
  int most_slices() const;
  // Returns whether a pipeline stage can begin at this layer: no later one needs an earlier one's selection.
  bool CanBeginStage(int layer) const;
  // Returns the names of the model's blocks that the CUDA back end has no kernel for.
  std::vector<std::string_view> BlocksWithoutGpuKernels() const;
};

// Reads a folder's config.json and any generation_config.json, or a GGUF file's headers. Of a multimodal
// model, reads the text model.
ModelConfig ReadModelConfig(const std::filesystem::path& path);

}  // namespace moiety
