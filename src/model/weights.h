#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "model/mixer.h"
#include "model/mtp_head.h"
#include "model/ngram_embedding.h"
#include "model/residual.h"
#include "moe/moe_layer.h"

namespace moiety {

// One rank's share of a model: the layers of a pipeline stage, and a tensor-parallel slice of them.
struct ModelShare {
  Range layers;
  Split split;
};

// One rank's slice of a decoder layer's weights, apart from routed experts.
struct DecoderLayer {
  explicit DecoderLayer(const LayerSite& site);

  // Returns the dense FFN that runs beside the routed experts, or alone. Null if there is none.
  const Ffn* side_ffn() const { return dense ? &*dense : moe && moe->shared() ? &*moe->shared() : nullptr; }

  std::optional<NgramEmbedding> ngrams;
  std::unique_ptr<ResidualLink> mixer_link;
  std::unique_ptr<Mixer> mixer;
  std::unique_ptr<ResidualLink> ffn_link;
  std::optional<MoeLayer> moe;
  std::optional<Ffn> dense;
  // In a layer that has both, the norms of their outputs.
  NormWeights moe_norm;
  NormWeights dense_norm;
};

// The weights that one rank holds of a model, apart from routed experts.
struct ModelWeights {
  ModelWeights(const ModelConfig& config, const ModelShare& own, WeightLoader& loader);

  // Returns the scratch memory of the hungriest part of any layer.
  std::int64_t ScratchBytes(int tokens) const;

  ModelShare share;
  bool first_stage;
  bool last_stage;
  Range vocabulary;  // This rank's rows of the embedding and of the LM head.

  CacheSpecs caches;
  std::vector<std::vector<float>> frequencies;  // For each of ModelConfig::ropes.
  Matrix embedding;
  std::vector<DecoderLayer> layers;
  std::unique_ptr<ResidualLink> head_link;
  Matrix head;
  std::optional<MtpHead> mtp;  // Its block is the last of `layers`.
};

// Returns whether the checkpoint stores both an embedding and an LM head, and they differ. A fine-tune or a
// quantiser may have changed the head alone, and left `tie_word_embeddings` set.
bool HasOwnHead(const ModelConfig& config, Checkpoint& checkpoint);

}  // namespace moiety
