#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "model/mixer.h"
#include "model/residual.h"

namespace moiety {

// The weights of a multi-token prediction (MTP) head, apart from its block, which is an ordinary decoder
// layer. Every tensor-parallel rank has the whole of the join, and applies it to the rows that it owns.
class MtpHead {
 public:
  // `site` is that of the head's block. Throws a CheckpointError if the checkpoint has no head.
  MtpHead(const LayerSite& site, Range vocabulary);

  // Returns the scratch memory of Join or of link(), whichever needs more.
  std::int64_t ScratchBytes(int rows) const;
  // Computes the block's residual from the positions' hidden states and the embeddings of the tokens that
  // follow them. `hidden` and `streams` have ModelConfig::mtp_cols(). Overwrites `embeddings`.
  void Join(Device& device, Tensor embeddings, Tensor hidden, Arena scratch, Tensor streams) const;
  // The link from the block's residual to the LM head.
  const ResidualLink& link() const { return *link_; }

  // This rank's rows of the head's own embedding table and LM head. Without them, the model's serve.
  const std::optional<Matrix>& embedding() const { return embedding_; }
  const std::optional<Matrix>& lm_head() const { return lm_head_; }

 private:
  struct Buffers {
    Tensor normed;
    Tensor projected;
  };

  Buffers TakeBuffers(int rows, Arena& arena) const;

  int streams_;
  NormWeights embedding_norm_;
  NormWeights hidden_norm_;
  Matrix from_embedding_;
  Matrix from_hidden_;
  std::unique_ptr<ResidualLink> link_;
  std::optional<Matrix> embedding_;
  std::optional<Matrix> lm_head_;
};

}  // namespace moiety
