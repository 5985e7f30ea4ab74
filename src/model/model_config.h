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

// A head for multi-token prediction (MTP): from a position's hidden state and the next token, it predicts the
// token after that one.
struct MtpConfig {
  LayerSpec block;
  // Whether the hidden state is the residual streams, and not the LM head's input. The block then has the
  // model's streams, and otherwise a plain residual.
  bool takes_streams = false;
  // Whether the hidden state's norm has a gain for each stream, and not one for all.
  bool has_stream_gains = false;
  // Whether the embedding and the hidden state each have a projection, and not half the columns of one.
  bool has_two_projections = false;
  // The renamings, after the model's own, that put the head's tensors under its block's prefix.
  std::vector<Storage::Renaming> renamings;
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
  std::optional<MtpConfig> mtp;  // Set if the model type can have a head, even if the checkpoint has none.
  bool has_mtp_head = false;     // The head is in use, and its block is the last of `specs`.

  Storage storage;
  std::vector<TokenId> end_tokens;

  // Puts the MTP head to use: makes its block the last layer, and adds its names to `storage`. Throws if the
  // model cannot have a head.
  void AddMtpHead();

  // The layers, including the block of an MTP head that is in use.
  int layers() const { return Count(specs); }
  // The layers without the MTP head's block, and so that block's index.
  int decoder_layers() const { return layers() - (has_mtp_head ? 1 : 0); }
  bool IsMtpBlock(int layer) const { return has_mtp_head && layer == decoder_layers(); }
  int residual_cols() const { return residual.streams * hidden; }
  bool mtp_takes_streams() const { return mtp && mtp->takes_streams; }
  // The columns of the hidden state that the MTP head takes, and of its block's residual.
  int mtp_cols() const { return mtp_takes_streams() ? residual_cols() : hidden; }
  // Returns a layer's residual, which only for the MTP head's block can differ from `residual`.
  ResidualConfig ResidualOf(int layer) const;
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
  // Returns whether a pipeline stage can begin at this layer: it is not the MTP head's block, and no later
  // layer needs an earlier one's selection.
  bool CanBeginStage(int layer) const;
};

// Reads a folder's config.json and any generation_config.json, or a GGUF file's headers. Of a multimodal
// model, reads the text model. `overrides` is as EngineOptions::hf_overrides.
ModelConfig ReadModelConfig(const std::filesystem::path& path, std::string_view overrides = {});

}  // namespace moiety
