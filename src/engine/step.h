#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/timeline.h"
#include "model/batch.h"
#include "moe/loaded_shards.h"
#include "moiety/request.h"

// The plan that a rank gets for a step, and its result. A plan is self-contained: a worker needs nothing
// about a request but its cache, so any step can be planned again, for any rank.

namespace moiety {

// A step's identity. The epoch tells a late result from that of a step that was planned again.
struct StepId {
  std::uint32_t epoch = 0;
  std::uint64_t number = 0;

  bool operator==(const StepId&) const = default;
};

// A chunk's sampling request: which prompt tokens to score, and how to sample the next tokens. There is a
// draw for the token after the sequence, and one more for each token of the draft.
struct SampleRequest {
  SamplingParams params;  // The seed is always set.
  int position = 0;       // The position of the first new token.
  int prompt_len = 0;
  std::vector<TokenId> history;    // All tokens before that, if a penalty needs them.
  std::vector<TokenMask> allowed;  // By draw, or empty.
  std::vector<TokenId> scored;     // The prompt token that each scoring output predicts.
  std::vector<TokenId> draft;
  int mtp_drafts = 0;  // The tokens that the MTP head is to propose afterwards.
  bool draft_logits = false;
};

// One rank's work in one step.
struct StepPlan {
  StepId id;
  std::vector<Chunk> chunks;
  // By chunk, and empty except in the last stage. A chunk with outputs but no request returns its logits.
  std::vector<std::optional<SampleRequest>> sample_requests;
  int micro_batches = 1;
  bool reports_load = false;
  int mtp_passes = 0;  // The ranks of the last stage make them together, whatever their own chunks need.
  // For PlanDelta: each chunk's request, and while the plan travels, how much of each list is left out.
  std::vector<RequestId> requests;
  std::vector<int> left_out;
};

// Returns the tensor slice that reports a chunk's result. The last stage's slices share the sampling.
constexpr int AnsweringSlice(int chunk, int slices) { return chunk % slices; }

// Returns whether sampling needs the sequence's history.
inline bool HasPenalties(const SamplingParams& params) {
  return params.repetition_penalty != 1 || params.presence_penalty != 0 || params.frequency_penalty != 0;
}

// A sampled token.
struct Draw {
  std::optional<TokenId> token;  // Unset if the logits were not finite.
  std::vector<Logprob> logprobs;
};

// The draws, scores or logits of one chunk.
struct ChunkResult {
  std::vector<Draw> draws;
  FloatBlock logits;
  std::vector<std::vector<Logprob>> scores;  // By scored token. Empty where the logits were not finite.
  // The MTP head's tokens to follow the accepted draws, with the head's own logprobs.
  std::vector<Logprob> mtp_draft;
};

// Returns how many leading tokens of a draft are those that were drawn. The draws up to and including the
// next are then exactly those that would have been made one at a time.
inline int Accepted(std::span<const TokenId> draft, std::span<const Draw> draws) {
  return static_cast<int>(
      std::ranges::mismatch(draft, draws, {}, {},
                            [](const Draw& draw) { return draw.token.value_or(kNoToken); })
          .in1 -
      draft.begin());
}

// One rank's reply to a StepPlan.
struct StepResult {
  StepId id;
  std::vector<ChunkResult> chunks;  // Filled in where this rank is the AnsweringSlice.
  int shards_touched = 0;
  int expert_rows = 0;
  std::int64_t step_us = 0;     // The step's duration, less the wait for the previous stage's rows.
  std::int64_t waiting_us = 0;  // The part of `step_us` spent waiting for other ranks.
  std::vector<std::int32_t> expert_load;
  std::vector<Interval> intervals;
  // The experts that the rank has loaded on demand since its last result, also in steps that broke off.
  ShardDigests loaded_shards;
  WeightReads reads;
};

}  // namespace moiety
