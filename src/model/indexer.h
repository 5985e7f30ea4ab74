#pragma once

#include "model/attention.h"
#include "model/projection.h"

namespace moiety {

// The indexer of a sparse attention block, which chooses the positions that each query sees. Its own keys,
// one per token, follow the block's in the KV cache rows. Every rank of a tensor group runs all of it.
class Indexer {
 public:
  Indexer(const IndexerConfig& config, int hidden, int query_latent_cols, const std::string& prefix,
          WeightLoader& loader);

  std::int64_t ScratchBytes(int tokens) const;

  // Stores every row's key, and selects for the segments of `args`, whose rows are those from `first_row` on.
  // The result lies in `scratch`.
  Selection Select(Device& device, const AttentionBatch& batch, const AttentionArgs& args, int first_row,
                   Tensor x, Tensor query_latents, Arena scratch) const;

 private:
  struct Buffers {
    Tensor keys;
    Tensor queries;
    Tensor weights;
    Selection selection;
  };

  Buffers TakeBuffers(int tokens, Arena& arena) const;

  IndexerConfig config_;
  Projection key_;
  NormWeights key_norm_;
  Projection query_;
  Matrix head_weights_;
};

}  // namespace moiety
