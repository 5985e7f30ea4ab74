#pragma once

#include <cstdint>

#include "base/tensor.h"
#include "ops/matrix.h"

// The arguments of the attention operations.

namespace moiety {

inline constexpr int kPageTokens = 16;

// Returns the row of the KV cache that holds one head of a slot. A slot is page * kPageTokens + token.
constexpr std::int64_t CacheRow(std::int64_t slot, int head, int heads) {
  return (slot / kPageTokens * heads + head) * kPageTokens + slot % kPageTokens;
}

// One layer's paged KV cache: a row for each (page, head, token), in that order. The key is the start of a
// row and the value is anywhere in it, so that MLA's latent can serve as both.
struct KvCache {
  Tensor rows;
  int heads = 1;
  int key_cols = 0;
  int value_offset = 0;
  int value_cols = 0;
  // The scales that dequantise an FP8 cache.
  float key_scale = 1;
  float value_scale = 1;

  // Returns the FP8 scale of a column. An indexer's key, which follows the key and the value, is unscaled.
  float ScaleAt(int col) const {
    return col < key_cols ? key_scale : col < value_offset + value_cols ? value_scale : 1;
  }
};

// Consecutive positions of one sequence, which are consecutive rows of the batch.
struct AttentionSegment {
  std::int32_t first_row = 0;
  std::int32_t rows = 0;
  std::int32_t first_position = 0;
  std::int32_t first_page = 0;  // Where the sequence's page table starts in `AttentionArgs::pages`.
};

// The positions chosen for sparse attention. Row r attends only to those listed from positions[r * most] on:
// `most` of them, or every position up to its own if those are fewer.
struct Selection {
  DeviceInts positions;
  int most = 0;
};

// The queries of sparse attention's indexer. The index score of a key is the sum over the heads of weight *
// relu(query . key).
struct IndexQueries {
  Tensor queries;
  Tensor weights;   // [rows, heads]
  int key_col = 0;  // Where the index key lies in a cache row.
};

// The arguments of causal attention, of each segment over its sequence. The segments are in order of their
// rows, and their own keys are in the KV cache already.
struct AttentionArgs {
  DeviceSpan<AttentionSegment> segments;
  DeviceInts pages;
  KvCache cache;
  float scale = 1;
  int window = 0;  // The sliding window, the query's own position included. 0 is no window.
  // Only PagedAttention reads `sinks` and `selection`, and either may be empty.
  Tensor sinks;  // By head, a logit that takes part in the softmax and has no value.
  Selection selection;
};

// The per-head matrices that turn an MLA latent into a key (without its rotary part) and a value. They are
// cut from one matrix, and so take the same inputs.
struct LatentExpansion {
  DeviceSpan<Matrix> keys;
  DeviceSpan<Matrix> values;
};

enum class RopeStyle {
  kHalves,  // Rotates columns (j, j + d/2).
  kPairs,   // Rotates columns (2j, 2j + 1).
};

}  // namespace moiety
