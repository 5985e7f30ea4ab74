#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/parallel_plan.h"

// Fitting a blueprint to the workers that have come.

namespace moiety {

// What a rank brings.
struct Resources {
  int host = 0;         // Ranks of a host fail together.
  int memory_pool = 0;  // Ranks of a pool share its `memory`.
  std::int64_t memory = 0;
  double speed = 1;
};

struct MemoryPlan {
  Placement placement;
  int pages = 0;
  int max_model_len = 0;
  std::vector<std::int64_t>
      expert_room;  // By rank: the bytes that its experts may take, now or after a failure.
};

// The placement if memory were no limit.
Placement PlaceFreely(const ParallelPlan& plan, std::span<const Resources> ranks);

// Throws an OutOfMemoryError that says what is needed, if the model does not fit.
MemoryPlan PlanMemory(const ParallelPlan& plan, std::span<const Resources> ranks);

// The pages that the options ask for. `page_bytes` is that of the rank whose pages are the largest.
std::int64_t WantedPages(const ParallelPlan& plan, std::int64_t page_bytes, std::int64_t default_pages);

}  // namespace moiety
