#pragma once

#include <optional>
#include <string>

#include "model/draft_inputs.h"

namespace moiety {

// The maker of a compressed cache, in which one entry stands for a group of positions. Its state is the
// unfinished group. Every rank of a tensor group runs all of it.
class Compressor {
 public:
  // The tensors and the steps that make an entry; Pooling describes the mean.
  struct Recipe {
    int ratio = 1;
    bool overlaps = false;
    WeightSlice values;
    std::optional<NormWeights> value_norm;  // Applied to each position, before the mean.
    std::optional<WeightSlice> logits;
    std::string logit_bias;
    NormWeights norm;  // Applied to the mean, if it has a gain.
    RopeConfig rope;
    int first_rotated_col = 0;
  };

  // Returns the recipe of compressed attention and of its indexer, for the tensors under `prefix`.
  static Recipe RecipeAt(const std::string& prefix, int cols, int ratio, bool overlaps,
                         const LayerSite& site);

  Compressor(const Recipe& recipe, const LayerSite& site);

  CacheId cache() const { return cache_; }
  std::int64_t ScratchBytes(int tokens) const;
  // Adds the rows to the cache.
  void Store(Device& device, const MixerBatch& batch, Tensor x, Arena scratch) const;

 private:
  struct Buffers {
    Tensor values;
    Tensor logits;
  };

  Buffers TakeBuffers(int tokens, Arena& arena) const;

  Matrix values_;
  std::optional<NormWeights> value_norm_;
  Matrix logits_;
  Pooling pooling_;
  CacheId cache_;
  CacheId state_;
  DraftInputs draft_inputs_;
};

}  // namespace moiety
