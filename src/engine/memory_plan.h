#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/parallel_plan.h"

// Memory planning: fits a ParallelPlan's experts and KV cache to the workers that have joined.

namespace moiety {

// The host, memory and speed of a rank's worker.
struct Resources {
  int host = 0;         // Ranks of a host fail together.
  int memory_pool = 0;  // Ranks of a pool share its `memory`.
  std::int64_t memory = 0;
  double speed = 1;
};

// The initial expert placement and the KV cache size, chosen to fit the ranks' memory.
struct MemoryPlan {
  Placement placement;
  int blocks = 0;  // Of each replica's cache.
  int max_model_len = 0;
  // By rank, the bytes that its experts may take, now or after a failure.
  std::vector<std::int64_t> expert_room;
};

// Returns the placement that unlimited memory would give.
Placement PlaceFreely(const ParallelPlan& plan, std::span<const Resources> ranks);

// Places the experts and sizes the KV cache. If the model does not fit, throws an OutOfMemoryError that says
// what is needed.
MemoryPlan PlanMemory(const ParallelPlan& plan, std::span<const Resources> ranks);

// As PlanMemory. But if the stages do not fit as they are cut for speed, cuts them by the ranks' memory.
MemoryPlan FitToMemory(ParallelPlan& plan, std::span<const Resources> ranks);

// Returns an expert_memory_bytes with which the model fits, if there is one.
std::optional<std::int64_t> AdvisedExpertMemory(const ParallelPlan& plan, std::span<const Resources> ranks);

// Returns the most blocks that a sequence of `length` holds at once, with `steps` of its chunks in flight and
// room for `resume_points`.
std::int64_t SequenceBlocks(const ParallelPlan& plan, int length, int steps = 1, int resume_points = 0);

// Returns the cache blocks with which a sequence of `length` runs at full speed and leaves its resume points.
std::int64_t AmpleBlocks(const ParallelPlan& plan, int length);

// Returns the number of cache blocks that the options ask for. `block_bytes` is the largest size of any
// rank's.
std::int64_t WantedBlocks(const ParallelPlan& plan, std::int64_t block_bytes, std::int64_t default_blocks);

// Returns the longest sequence, up to max_model_len, that a cache of `blocks` can hold.
int LongestSequence(const ParallelPlan& plan, std::int64_t blocks);

}  // namespace moiety
