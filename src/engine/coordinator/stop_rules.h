#pragma once

#include <algorithm>
#include <vector>

#include "engine/coordinator/sequence.h"

namespace moiety {

// The rules by which a sequence that samples ends.
struct StopRules {
  bool IsStopToken(const SamplingParams& params, TokenId token) const {
    return std::ranges::count(params.stop_token_ids, token) > 0 ||
           (!params.ignore_eos && std::ranges::count(end_tokens, token) > 0);
  }

  // Returns how many more tokens a sequence may have.
  int TokensLeft(const Sequence& sequence, const SamplingParams& params) const {
    const int room = max_model_len - sequence.given_len();
    return std::min(room, params.max_tokens.value_or(room)) - sequence.new_tokens();
  }

  FinishReason ReasonToFinish(const Sequence& sequence, const SamplingParams& params) const {
    if (IsStopToken(params, sequence.tokens.back())) return FinishReason::kStop;
    return TokensLeft(sequence, params) == 0 ? FinishReason::kLength : FinishReason::kNone;
  }

  int max_model_len = 0;
  std::vector<TokenId> end_tokens;
};

}  // namespace moiety
