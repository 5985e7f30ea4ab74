#pragma once

#include <cstdint>

#include "base/tensor.h"

// The arguments of the operations that choose experts and carry rows to them and back.

namespace moiety {

inline constexpr int kMaxExperts = 2048;

enum class Scoring { kSoftmax, kSigmoid };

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

// Each token's experts, best first. A (token, slot) pair is numbered token * top_k + slot.
struct Routing {
  DeviceInts experts;
  Tensor weights;  // [tokens, top_k]
};

// A row in one of several tensors, usually one per rank.
struct RowRef {
  std::int32_t tensor = 0;
  std::int32_t row = 0;
};

struct Assignment {
  std::int32_t token = 0;
  std::int32_t expert = 0;
};

// What a rank asks of all ranks. Rank r is to compute assignments[offsets[r], offsets[r + 1]).
struct DispatchMessage {
  DeviceInts offsets;
  DeviceSpan<Assignment> assignments;
  Tensor rows;  // One per token.
};

// What a rank answers. Rank r's results start at rows[offsets[r]], in the order that r asked for them.
struct CombineMessage {
  DeviceInts offsets;
  Tensor rows;
};

// Rows sorted by the FFN that they go through: FFN g takes entries [offsets[g], offsets[g + 1]).
struct RowGroups {
  DeviceInts offsets;
  DeviceSpan<RowRef> sources;
  DeviceInts targets;  // Rows of the output.
};

// Kept in device memory and read once a step, so that a layer never waits for the device.
struct ExchangeReport {
  std::int32_t bad_rank = -1;  // A rank whose message held an index out of range.
  std::int32_t experts_touched = 0;
};

struct ExchangeContext {
  int rank = 0;
  DeviceSpan<ExchangeReport> report;
};

}  // namespace moiety
