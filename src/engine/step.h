#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/timeline.h"
#include "model/batch.h"
#include "moiety/request.h"

// What a rank is told to do in a step, and what it answers. A plan is complete in itself: a worker keeps
// nothing about a request but its KV pages, so any step can be planned again, for any rank.

namespace moiety {

struct StepId {
  std::uint32_t epoch = 0;
  std::uint64_t number = 0;

  bool operator==(const StepId&) const = default;
};

// What becomes of a chunk's logits: its first outputs score the prompt, and one more draws a token.
struct SampleRequest {
  SamplingParams params;  // With a seed.
  int position = 0;       // Of the new token.
  int prompt_len = 0;
  std::vector<TokenId> history;  // All earlier tokens, if a penalty needs them.
  std::optional<TokenMask> allowed;
  std::vector<TokenId> scored;  // The prompt tokens that follow those first outputs.
};

struct StepPlan {
  StepId id;
  std::vector<Chunk> chunks;
  // By chunk. A chunk with outputs and no draw gets its logits back.
  // Empty before the last stage.
  std::vector<std::optional<SampleRequest>> sample_requests;
  int micro_batches = 1;
  bool reports_load = false;
};

// The ranks of the last stage's tensor group share the sampling. This is the slice that answers for a chunk.
constexpr int AnsweringSlice(int chunk, int slices) { return chunk % slices; }

// Whether a draw must be given the sequence's history.
inline bool HasPenalties(const SamplingParams& params) {
  return params.repetition_penalty != 1 || params.presence_penalty != 0 || params.frequency_penalty != 0;
}

struct ChunkResult {
  std::optional<TokenId> token;  // Unset after a draw if the logits were not finite.
  std::vector<Logprob> logprobs;
  FloatBlock logits;
  std::vector<std::vector<Logprob>> scores;  // One is empty if its logits were not finite.
};

struct StepResult {
  StepId id;
  std::vector<ChunkResult> chunks;  // Filled in for those that this rank answers for.
  int shards_touched = 0;
  int expert_rows = 0;
  std::int64_t step_us = 0;     // From when the earlier stage's rows were there.
  std::int64_t waiting_us = 0;  // The part of that which was spent on waiting for other ranks.
  std::vector<std::int32_t> expert_load;
  std::vector<Interval> intervals;
};

}  // namespace moiety
