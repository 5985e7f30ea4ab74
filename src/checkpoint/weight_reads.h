#pragma once

#include <cstdint>

namespace moiety {

// Counts of where a rank's weights came from, as in EngineStats.
struct WeightReads {
  std::int64_t expert_hits = 0;
  std::int64_t expert_misses = 0;
  std::int64_t expert_bytes = 0;
  std::int64_t cache_hits = 0;
  std::int64_t cache_misses = 0;
  std::int64_t cache_bytes = 0;

  void Add(const WeightReads& more) {
    expert_hits += more.expert_hits;
    expert_misses += more.expert_misses;
    expert_bytes += more.expert_bytes;
    cache_hits += more.cache_hits;
    cache_misses += more.cache_misses;
    cache_bytes += more.cache_bytes;
  }
};

}  // namespace moiety
