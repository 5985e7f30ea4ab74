#pragma once

#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

#include "model/attention.h"
#include "moe/moe_layer.h"

namespace moiety {

// The layers of a pipeline stage, and a tensor-parallel slice of them.
struct ModelShare {
  Range layers;
  Split split;
};

struct DecoderLayer {
  DecoderLayer(const ModelConfig& config, int layer, Split split, WeightLoader& loader);

  NormWeights attention_norm;
  std::unique_ptr<Attention> attention;
  NormWeights ffn_norm;
  std::variant<Ffn, MoeLayer> ffn;
};

// What one rank holds of a model, apart from routed experts.
struct ModelWeights {
  ModelWeights(const ModelConfig& config, const ModelShare& own, WeightLoader& loader);

  std::int64_t AttentionScratchBytes(int tokens) const;
  // Of one page, over all of these layers.
  std::int64_t PageBytes(DType cache_type) const;

  ModelShare share;
  bool first_stage;
  bool last_stage;
  Range vocabulary;  // The rows of the embedding and of the head.

  Matrix embedding;
  std::vector<DecoderLayer> layers;
  NormWeights final_norm;
  Matrix head;
};

}  // namespace moiety
