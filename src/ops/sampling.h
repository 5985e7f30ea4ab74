#pragma once

namespace moiety {

// How a token is drawn from a row of logits, as SamplingParams describes it.
struct SamplerArgs {
  float temperature = 0;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  double fraction = 0;  // In [0, 1): where in the distribution the token lies.
};

}  // namespace moiety
