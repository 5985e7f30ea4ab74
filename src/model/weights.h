#pragma once

#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

#include "model/attention.h"
#include "moe/moe_layer.h"

namespace moiety {

// One rank's share of a model: the layers of a pipeline stage, and a tensor-parallel slice of them.
struct ModelShare {
  Range layers;
  Split split;
};

// One rank's slice of a decoder layer's weights, apart from routed experts.
struct DecoderLayer {
  DecoderLayer(const ModelConfig& config, int layer, Split split, WeightLoader& loader);

  NormWeights attention_norm;
  std::unique_ptr<Attention> attention;
  NormWeights ffn_norm;
  std::variant<Ffn, MoeLayer> ffn;
};

// The weights that one rank holds of a model, apart from routed experts.
struct ModelWeights {
  ModelWeights(const ModelConfig& config, const ModelShare& own, WeightLoader& loader);

  std::int64_t AttentionScratchBytes(int tokens) const;
  // Returns the bytes of one KV cache page, over all of this rank's layers.
  std::int64_t PageBytes(DType cache_type) const;

  ModelShare share;
  bool first_stage;
  bool last_stage;
  Range vocabulary;  // This rank's rows of the embedding and of the LM head.

  Matrix embedding;
  std::vector<DecoderLayer> layers;
  NormWeights final_norm;
  Matrix head;
};

// Returns whether the checkpoint stores both an embedding and an LM head, and they differ. A fine-tune or a
// quantiser may have changed the head alone, and left `tie_word_embeddings` set.
bool HasOwnHead(const ModelConfig& config, Checkpoint& checkpoint);

}  // namespace moiety
