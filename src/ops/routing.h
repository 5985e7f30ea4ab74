#pragma once

#include <cstdint>

#include "base/tensor.h"

// The arguments of the operations that choose experts and carry rows to them and back.

namespace moiety {

inline constexpr int kMaxExperts = 2048;
inline constexpr int kMaxTopK = 64;

enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

struct RouterConfig {
  int experts = 0;
  int top_k = 0;
  Scoring scoring = Scoring::kSoftmax;
  // A correction bias steers the choice but not the weights. With it, a group is ranked by the sum of its
  // two best experts; without, by its best.
  bool has_bias = false;
  int groups = 1;
  int top_groups = 1;
  bool renormalize = false;
  float scale = 1;
};

struct RouterTables {
  Tensor bias;  // Read if the config has one.
  // If not empty, [vocabulary][top_k] experts, which a token takes by its id whatever their scores are.
  DeviceInts hash;
  DeviceInts token_ids;
};

// Each token's experts, best first. A (token, slot) pair is numbered token * top_k + slot.
struct Routing {
  DeviceInts experts;
  Tensor weights;  // [tokens, top_k]
  // Numbers the first row, so that choices which should be spread out differ from call to call.
  std::uint64_t first_token = 0;
};

// A row in one of several tensors, usually one per rank.
struct RowRef {
  std::int32_t tensor = 0;
  std::int32_t row = 0;
};

// For benchmarks.
enum class ForcedRouting {
  kNone,
  kBalanced,  // Every expert gets the same number of tokens.
  kRandom,    // Uniform and independent.
};

// An expert is cut into slices by width. A slice of an expert is a shard, numbered expert * slices + slice.
struct Assignment {
  std::int32_t token = 0;
  std::int32_t shard = 0;
};

// Where each shard's rows go. A token takes one of the shard's ways at random.
struct ShardRoutes {
  DeviceInts ranks;  // By shard, then by way.
  int ways = 1;
};

// What a rank asks of all ranks. Rank r is to compute assignments[offsets[r], offsets[r + 1]).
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

// A rank's work in one exchange. Each rank has a section of the results, as long as its list of assignments
// can be, where its rows come in the order that it asked for them.
struct ExpertGroups {
  RowGroups awaited;  // The shards that some other rank has rows for.
  RowGroups local;    // Those with only this rank's own rows, which can wait until the others' have left.
  DeviceInts counts;  // Rows, by the rank that asked.
};

// Kept in device memory and read once a step, so that a layer never waits for the device.
struct ExchangeReport {
  std::int32_t bad_rank = -1;  // A rank whose message held an index out of range.
  std::int32_t shards_touched = 0;
  std::int32_t rows = 0;
};

struct ExchangeContext {
  int rank = 0;
  int slices = 1;
  DeviceSpan<ExchangeReport> report;
};

}  // namespace moiety
