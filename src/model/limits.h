#pragma once

namespace moiety {

// The most that a replica is ever asked to do.
struct ModelLimits {
  int max_tokens = 0;     // In one step.
  int max_sequences = 0;  // With pages in the cache.
  int pages = 0;
};

}  // namespace moiety
