#pragma once

#include <algorithm>

namespace moiety {

// The tokens that one replica's step has left, and who may take them. A sequence is known here by the
// positions that it has yet to plan. With one it decodes, and always finds room. A prompt is long if it takes
// more than a whole step, and then leaves up to half of the rest to short ones.
class StepBudget {
 public:
  // What the sequences ask of a step.
  struct Demand {
    int decode_tokens = 0;
    int short_prompt_tokens = 0;
  };

  StepBudget() = default;
  StepBudget(int max_tokens, int most_prefill, Demand demand)
      : max_tokens_(max_tokens),
        tokens_(std::min(max_tokens, demand.decode_tokens + most_prefill)),
        prefill_(std::max(1, tokens_ - demand.decode_tokens)),
        long_prefill_(prefill_ - std::min(demand.short_prompt_tokens, prefill_ / 2)) {}

  int tokens() const { return tokens_; }
  int RoomFor(int unplanned) const {
    return unplanned <= 1 ? tokens_
                          : std::min({tokens_, prefill_, unplanned > max_tokens_ ? long_prefill_ : prefill_});
  }

  void Take(int unplanned, int tokens) {
    tokens_ -= tokens;
    if (unplanned > 1) prefill_ -= tokens;
    if (unplanned > max_tokens_) long_prefill_ -= tokens;
  }
  void Limit(int tokens) { tokens_ = std::min(tokens_, tokens); }

 private:
  int max_tokens_ = 0;
  int tokens_ = 0;
  int prefill_ = 0;
  int long_prefill_ = 0;
};

}  // namespace moiety
