#pragma once

#include <array>

#include "engine/coordinator/membership.h"

namespace moiety {

// The policy for the size of prefill chunks while streams wait for them: as many tokens as take about a
// target time. A token costs more the longer its context is, so each doubling of the position is timed by
// itself. The choice changes no bit of any result.
class ChunkPolicy {
 public:
  struct Config {
    Seconds target{0};     // 0 keeps whole chunks.
    int least_tokens = 1;  // Fewer would spend the step on reading weights.
  };

  explicit ChunkPolicy(Config config) : config_(config) {}

  // Returns the most prompt tokens for a step whose furthest chunk starts at `position`.
  int Tokens(int position) const;
  void Record(int position, int tokens, Seconds time);

 private:
  Config config_;
  std::array<int, 32> tokens_{};  // By doubling of the position. 0 until such a step has been timed.
};

}  // namespace moiety
