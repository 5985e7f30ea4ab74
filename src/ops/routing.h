#pragma once

#include <cstdint>

#include "base/tensor.h"

// The arguments of the routing, dispatch and combine operations.

namespace moiety {

inline constexpr int kMaxExperts = 2048;
inline constexpr int kMaxTopK = 64;

enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

// How a router turns logits into top-k experts and their weights.
struct RouterConfig {
  int experts = 0;
  int top_k = 0;
  Scoring scoring = Scoring::kSoftmax;
  // Whether there is a correction bias, which steers the choice but not the weights. With one, a group of
  // experts is ranked by the sum of its two best; without, by its best.
  bool has_bias = false;
  int groups = 1;
  int top_groups = 1;
  bool renormalize = false;
  float scale = 1;
};

// The device arrays that a router reads besides its logits.
struct RouterTables {
  Tensor bias;  // Read only if RouterConfig::has_bias is set.
  // Hash routing, if not empty: [vocabulary][top_k] experts, which a token takes by its id whatever their
  // scores are.
  DeviceInts hash;
  DeviceInts token_ids;
  Tensor scales;  // If not empty, a factor on the weight of each expert.
};

// A router's output: each token's experts, best first, and their weights. A (token, slot) pair is numbered
// token * top_k + slot.
struct Routing {
  DeviceInts experts;
  Tensor weights;  // [tokens, top_k]
  // The number of the first row, which seeds forced routing and the choice among a shard's copies, so that
  // both differ from call to call.
  std::uint64_t first_token = 0;
};

// A row in one of several tensors, usually one per rank.
struct RowRef {
  std::int32_t tensor = 0;
  std::int32_t row = 0;
};

// Synthetic routing that replaces the router's choice, for benchmarks.
enum class ForcedRouting {
  kNone,
  kBalanced,  // Every expert gets the same number of tokens.
  kRandom,    // Uniform and independent.
};

// A token that is to go through an expert shard. An expert is cut into slices by width, and a shard is one
// slice of one expert, numbered expert * slices + slice.
struct Assignment {
  std::int32_t token = 0;
  std::int32_t shard = 0;
};

// The table of the ranks that each shard's rows go to. A shard has `ways` entries, and a token takes one of
// them pseudo-randomly.
struct ShardRoutes {
  DeviceInts ranks;  // By shard, then by way.
  int ways = 1;
};

// One rank's dispatch message to all ranks. Rank r is to compute assignments[offsets[r], offsets[r + 1]).
struct DispatchMessage {
  DeviceInts offsets;
  DeviceSpan<Assignment> assignments;
  Tensor rows;  // One per token.
};

// Rows sorted by the FFN that they go through: FFN g takes entries [offsets[g], offsets[g + 1]), in any
// order.
struct RowGroups {
  DeviceInts offsets;
  DeviceSpan<RowRef> sources;
  DeviceInts targets;  // Rows of the output.
};

// A rank's expert work in one exchange. Each sender has a section of the results, as long as its list of
// assignments can be, where its rows come in the order that it asked for them.
struct ExpertGroups {
  RowGroups awaited;  // The shards that some other rank has rows for.
  RowGroups local;    // The shards with only this rank's rows. They can run after peers' results are sent.
  DeviceInts counts;  // The number of rows from each sender.
};

// The errors and statistics of a step's exchanges. Kept in device memory and read once a step, so that a
// layer never waits for the device.
struct ExchangeReport {
  std::int32_t bad_rank = -1;  // A rank whose message held an index out of range.
  std::int32_t shards_touched = 0;
  std::int32_t rows = 0;
};

// The arguments that PlanDispatch and GroupByExpert share: this rank, the slices per expert, and the report.
struct ExchangeContext {
  int rank = 0;
  int slices = 1;
  DeviceSpan<ExchangeReport> report;
};

}  // namespace moiety
