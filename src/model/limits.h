#pragma once

namespace moiety {

// The limits on a replica's work, by which its buffers and KV cache are sized.
struct ModelLimits {
  int max_tokens = 0;     // The most tokens in one step.
  int max_sequences = 0;  // The most sequences with pages in the KV cache.
  int pages = 0;          // The size of the KV cache.
};

}  // namespace moiety
