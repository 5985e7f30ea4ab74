#pragma once

namespace moiety {

// The limits on a replica's work, by which its buffers are sized.
struct ModelLimits {
  int max_tokens = 0;     // The most tokens in one step.
  int max_sequences = 0;  // The most sequences with a place in the cache.
};

}  // namespace moiety
