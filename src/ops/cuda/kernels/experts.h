#pragma once

#include "ops/cuda/kernels/rows.h"
#include "ops/routing.h"

// The kernels that choose experts, and sort rows on their way to them and back. Device has their contracts.

namespace moiety::cuda {

// A block for each token.
struct RouteArgs {
  static constexpr Kernel kKernel{"Route", kWarp};
  View logits;
  RouterConfig config;
  const float* bias;
  DeviceInts hash;
  const std::int32_t* token_ids;
  std::int32_t* experts;
  View weights;
};

// A thread for each token.
struct ForceRoutingArgs {
  static constexpr Kernel kKernel{"ForceRouting", kRowThreads};
  ForcedRouting kind;
  int experts;
  int tokens;
  int top_k;
  const std::uint64_t* first_token;
  std::int32_t* chosen;
};

// A thread for each slot.
struct CountTokensArgs {
  static constexpr Kernel kKernel{"CountTokens", kRowThreads};
  DeviceInts experts;
  std::int32_t* counts;
};

// A block for each rank.
struct PlanDispatchArgs {
  static constexpr Kernel kKernel{"PlanDispatch", 512};
  DeviceInts experts;
  int top_k;
  int slices;
  ShardRoutes routes;
  const std::uint64_t* first_token;  // Read if there are several ways.
  std::int32_t* offsets;
  Assignment* assignments;
  RowRef* places;
};

struct Letter {
  const std::int32_t* offsets;
  const Assignment* assignments;
  int section;
  int tokens;
};

struct Request {
  RowRef source;
  int target;
  int shard;
};

// One block.
struct GroupByExpertArgs {
  static constexpr Kernel kKernel{"GroupByExpert", 512};
  const Letter* letters;
  int senders;
  DeviceInts local_index;
  int rank;
  ExchangeReport* report;
  ExpertGroups out;
  // Scratch: as many as `out` can take, and two for each local shard.
  Request* requests;
  int* cursors;
  int* is_awaited;
};

struct CombineArgs {
  static constexpr Kernel kKernel{"Combine", kRowThreads};
  const View* results;
  const RowRef* places;
  View weights;
  int slices;
  View addend;
  View out;
};

}  // namespace moiety::cuda
