#pragma once

namespace moiety {

// The settings for sampling a token from one row of logits, with the meanings that SamplingParams gives them.
struct SamplerArgs {
  float temperature = 0;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  double fraction = 0;  // The uniform random number, in [0, 1), that picks the token from the distribution.
};

}  // namespace moiety
