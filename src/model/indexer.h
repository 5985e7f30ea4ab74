#pragma once

#include <optional>

#include "model/compressor.h"

namespace moiety {

// The indexer of a sparse attention block, which chooses the entries that each query sees. It has a cache of
// its own keys. Every rank of a tensor group runs all of it.
class Indexer {
 public:
  // `query_inputs` is the width of the rows that the queries are made from.
  Indexer(const IndexerConfig& config, int query_inputs, const LayerSite& site);

  std::int64_t ScratchBytes(int tokens) const;

  // Stores every row's key, and selects for the rows from `first_row` on, which are those of the segments
  // from `first_segment` on.
  Selection Select(Device& device, const MixerBatch& batch, Tensor x, Tensor query_inputs, Arena scratch,
                   int first_segment = 0, int first_row = 0) const;

 private:
  struct Buffers {
    Tensor keys;
    Tensor queries;
    Tensor weights;
  };

  Buffers TakeBuffers(int tokens, Arena& arena) const;

  IndexerConfig config_;
  // The keys are pooled by a compressor, or else made for each token.
  std::optional<Compressor> compressor_;
  Matrix key_;
  NormWeights key_norm_;
  CacheId cache_ = 0;
  Matrix query_;
  std::optional<NormWeights> query_norm_;
  Range rotated_cols_;
  Matrix head_weights_;
};

}  // namespace moiety
