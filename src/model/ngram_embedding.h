#pragma once

#include <cstdint>
#include <vector>

#include "ep/all_reduce.h"
#include "model/convolution.h"
#include "model/draft_inputs.h"
#include "model/residual.h"

namespace moiety {

// An embedding of the n-grams that end at each token, hashed into a table that stays in the checkpoint's
// files. Each residual stream takes as much of it as matches the stream, and a convolution of that.
//
// The convolution runs over rows that different ranks of a tensor group own. So they share their rows' few
// gates, and each runs all of it.
class NgramEmbedding {
 public:
  NgramEmbedding(const NgramConfig& config, const LayerSite& site);

  std::int64_t ScratchBytes(int tokens) const;
  // Adds the embedding to the residual of this rank's own rows.
  void Forward(Device& device, const Batch& batch, const BatchCache& cache, AllReduce& tensor,
               const OwnedRows& rows, Arena scratch, Residual& residual);

 private:
  struct Buffers {
    Tensor embeddings;
    Tensor values;
    Tensor gated;  // The values, once for each stream and times its gate.
    Tensor queries;
  };

  Buffers TakeBuffers(int tokens, Arena& arena) const;
  void LookUp(Device& device, const Batch& batch, Tensor embeddings);

  NgramConfig config_;
  int streams_;
  int slice_;
  std::vector<std::int64_t> multipliers_;  // By distance from the n-gram's last token.
  std::vector<std::int64_t> head_rows_;
  std::vector<std::int64_t> head_offsets_;
  MappedTable table_;
  Matrix key_;
  Matrix value_;
  NormWeights key_norm_;
  NormWeights query_norm_;
  NormWeights convolution_norm_;
  ShortConvolution convolution_;
  DraftInputs draft_inputs_;

  // The table's rows for a step, and their values.
  std::vector<std::int64_t> wanted_;
  std::vector<float> found_;
};

}  // namespace moiety
