#pragma once

#include <cstdint>
#include <optional>
#include <vector>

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

// The drawing of one token.
struct Draw {
  SamplingParams params;  // With a seed.
  int position = 0;       // Of the new token.
  int prompt_len = 0;
  std::vector<TokenId> history;  // All earlier tokens, if a penalty needs them.
};

struct StepPlan {
  StepId id;
  std::vector<Chunk> chunks;
  // By chunk. A chunk with outputs and no draw gets its logits back.
  std::vector<std::optional<Draw>> draws;
};

struct LogitRows {
  std::vector<float> values;
};

struct ChunkResult {
  std::optional<TokenId> token;  // Unset after a draw if the logits were not finite.
  std::vector<Logprob> logprobs;
  LogitRows logits;
};

struct StepResult {
  StepId id;
  std::vector<ChunkResult> chunks;
  int experts_touched = 0;
};

}  // namespace moiety
