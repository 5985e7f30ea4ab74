#pragma once

#include "model/mixer.h"

namespace moiety {

// The inputs of a recurrence at the positions of a draft, which the cache keeps for one step.
//
// A state for each position of a draft would be too large. So a step leaves only the states before and after
// it, and if a part is accepted, the next step advances the former by that part's inputs, ahead of its own
// rows.
class DraftInputs {
 public:
  DraftInputs() = default;
  DraftInputs(int cols, const LayerSite& site)
      : cols_(cols), id_(site.caches.Add(CacheSpec::DraftInputs(cols))) {}

  std::int64_t ScratchBytes(int tokens) const {
    return Arena::Measure([&](Arena& arena) { arena.TakeFloats(tokens, cols_); });
  }

  // Returns the rows that the recurrence must run on: those of `x`, and then any that are replayed.
  Tensor WithReplayed(Device& device, const BatchCache& cache, Tensor x, Arena& scratch) const {
    return cache.Replay(device, id_, x, scratch);
  }

 private:
  int cols_ = 0;
  CacheId id_ = 0;
};

}  // namespace moiety
