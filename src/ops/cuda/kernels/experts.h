#pragma once

#include "ops/cuda/kernels/rows.h"
#include "ops/routing.h"

// The kernels of routing, dispatch and combine. The methods of Device with the same names document them.

namespace moiety::cuda {

// The arguments of Route, which runs one block for each token.
struct RouteArgs {
  static constexpr Kernel kKernel{"Route", kWarp};
  View logits;
  RouterConfig config;
  const float* bias;
  DeviceInts hash;
  const std::int32_t* token_ids;
  std::int32_t* experts;
  View weights;
  const float* expert_scales;  // May be null.
};

// The arguments of ForceRouting, which runs one thread for each token.
struct ForceRoutingArgs {
  static constexpr Kernel kKernel{"ForceRouting", kRowThreads};
  ForcedRouting kind;
  int experts;
  int tokens;
  int top_k;
  const std::uint64_t* first_token;
  std::uint64_t fixed_first_token;  // Read only if first_token is null.
  std::int32_t* chosen;
};

// The arguments of CountTokens, which runs one thread for each (token, slot).
struct CountTokensArgs {
  static constexpr Kernel kKernel{"CountTokens", kRowThreads};
  DeviceInts experts;
  std::int32_t* counts;
};

// The arguments of PlanDispatch, which runs one block for each destination rank.
struct PlanDispatchArgs {
  static constexpr Kernel kKernel{"PlanDispatch", 512};
  DeviceInts experts;
  int top_k;
  int slices;
  ShardRoutes routes;
  const std::uint64_t* first_token;  // Read only if routes.ways > 1.
  std::int32_t* offsets;
  Assignment* assignments;
  RowRef* places;
};

// A DispatchMessage that kernels can read.
struct MessageView {
  const std::int32_t* offsets;
  const Assignment* assignments;
  int section;  // The capacity of `assignments`, and so the sender's share of the result rows.
  int tokens;
};

// A row that some rank asks this one to compute: its input, its result row, and the shard's local index.
struct Request {
  RowRef source;
  int target;
  int shard;
};

// The arguments of GroupByExpert, which runs as one block.
struct GroupByExpertArgs {
  static constexpr Kernel kKernel{"GroupByExpert", 512};
  const MessageView* messages;
  int senders;
  DeviceInts local_index;
  int rank;
  ExchangeReport* report;
  ExpertGroups out;
  // Scratch: as many requests as `out` can take, and a cursor and a flag for each local shard.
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
