#pragma once

#include <cstdint>

#include "base/tensor.h"
#include "ops/matrix.h"

// The arguments of the attention operations.

namespace moiety {

inline constexpr int kPageTokens = 16;

// One layer's keys and values: a row for each (page, head, token), in that order. The key is the start of
// a row and the value is anywhere in it, so that MLA's latent can serve as both.
struct KvCache {
  Tensor rows;
  int heads = 1;
  int key_cols = 0;
  int value_offset = 0;
  int value_cols = 0;

  // A slot is page * kPageTokens + token.
  std::int64_t RowOf(std::int64_t slot, int head) const {
    return (slot / kPageTokens * heads + head) * kPageTokens + slot % kPageTokens;
  }
};

// Consecutive positions of one sequence, which are consecutive rows of the batch.
struct AttentionSegment {
  std::int32_t first_row = 0;
  std::int32_t rows = 0;
  std::int32_t first_position = 0;
  std::int32_t first_page = 0;  // Where the sequence's page table starts in `AttentionArgs::pages`.
};

// Causal attention of each segment over its sequence. The segments' own keys are in the cache already.
struct AttentionArgs {
  DeviceSpan<AttentionSegment> segments;
  DeviceInts pages;
  KvCache cache;
  float scale = 1;
  int window = 0;  // How many positions a query sees, its own included. 0 is all.
};

// The per-head matrices that turn an MLA latent into a key (without its rotary part) and a value.
struct LatentExpansion {
  DeviceSpan<Matrix> keys;
  DeviceSpan<Matrix> values;
};

enum class RopeStyle {
  kHalves,  // Rotates columns (j, j + d/2).
  kPairs,   // Rotates columns (2j, 2j + 1).
};

}  // namespace moiety
