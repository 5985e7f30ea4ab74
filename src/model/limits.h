#pragma once

#include <algorithm>

namespace moiety {

// The limits on a replica's work, by which its buffers are sized.
struct ModelLimits {
  int max_tokens = 0;     // The most tokens in one step.
  int max_sequences = 0;  // The most sequences with a place in the cache.
  int max_draft = 0;      // The most tokens in one draft.

  // Returns the most rows that go through the LM head at once. A whole draft shares one read of its weights.
  int max_logit_rows() const { return std::max(max_sequences, max_draft + 1); }
};

}  // namespace moiety
