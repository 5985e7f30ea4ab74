#pragma once

#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

#include "model/attention.h"
#include "moe/moe_layer.h"

namespace moiety {

struct DecoderLayer {
  NormWeights attention_norm;
  std::unique_ptr<Attention> attention;
  NormWeights ffn_norm;
  std::variant<Ffn, MoeLayer> ffn;
};

// Everything that one rank holds of a model.
struct ModelWeights {
  ModelWeights(const ModelConfig& config, const Placement& placement, int rank, WeightLoader& loader);

  // The most that any block needs.
  std::int64_t ScratchBytes(int tokens) const;
  // Of one page, over all layers.
  std::int64_t PageBytes(DType cache_type) const;

  Matrix embedding;
  std::vector<DecoderLayer> layers;
  NormWeights final_norm;
  Matrix head;
};

}  // namespace moiety
