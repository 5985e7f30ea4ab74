#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/mapping.h"
#include "base/thread_pool.h"
#include "engine/worker/sampler.h"
#include "model/model.h"

namespace moiety {

// The end of a pass on a rank of the last stage: the LM head, and from its logits the chunks' draws and
// scores.
class OutputSampler {
 public:
  OutputSampler(int vocab_size, int max_rows, Device& device, ThreadPool& pool);

  // Returns a result for each chunk of the model's last pass, filled in where this rank is the
  // AnsweringSlice. The ranks of a tensor group call this together.
  std::vector<ChunkResult> Sample(Model& model, std::span<const std::optional<SampleRequest>> requests,
                                  AllReduce& tensor);

 private:
  // An output of the pass.
  struct Row {
    const SampleRequest* request;  // Null if the logits themselves are wanted.
    ChunkResult* result;
    int slice;  // The AnsweringSlice.
    int place;  // The index among the outputs of its chunk.

    // Returns the index among the chunk's draws, which is negative if the row scores a prompt token.
    int draw() const { return place - Count(request->scored); }
  };

  // Samples as many rows as `logits_` holds, or fewer, from this rank's columns of their logits.
  void SampleRows(std::span<const Row> rows, Tensor own_logits, AllReduce& tensor);
  // Samples the tokens that the GPU can, and cancels the gather of the logits that the host does not need.
  void SampleOnGpu(std::span<const Row> rows, Tensor logits, Accelerator& gpu);

  int vocab_size_;
  int max_rows_;
  Device& device_;
  ThreadPool& pool_;
  std::vector<Sampler> samplers_;  // By thread.
  Mapping logits_;                 // Host memory for `max_rows_` rows.
  std::vector<Row> rows_;
  std::vector<int> collectors_;  // By row of logits: the tensor slice that gathers it, or -1.
  // By row of logits: the token, if the GPU sampled it. kNoToken if the logits were not finite.
  std::vector<std::optional<TokenId>> gpu_tokens_;
};

}  // namespace moiety
