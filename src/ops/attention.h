#pragma once

#include <cstdint>

#include "base/tensor.h"
#include "ops/matrix.h"

// The arguments of the attention operations.

namespace moiety {

inline constexpr int kPageTokens = 16;

// Returns the row of a page that holds one head of a token.
constexpr int RowInPage(int token, int head) { return head * kPageTokens + token; }

// One layer's paged KV cache. A page has a row for each (head, token), in that order, and a slot is page *
// kPageTokens + token. The key is the start of a row and the value is anywhere in it, so that MLA's latent
// can serve as both.
struct KvCache {
  Tensor rows;  // Starts at page 0, and has at least a row for each slot.
  int heads = 1;
  int key_cols = 0;
  int value_offset = 0;
  int value_cols = 0;
  // The scales that dequantise an FP8 cache.
  float key_scale = 1;
  float value_scale = 1;
  std::int64_t page_bytes = heads * kPageTokens * rows.row_bytes();  // From one page to the next.
  // The positions that one entry stands for. Above 1 the cache is compressed: it has one head, an entry lies
  // in the page of its last position, and a query sees only the entries that are complete.
  int ratio = 1;

  // Returns the FP8 scale of a column.
  float ScaleAt(int col) const { return col < key_cols ? key_scale : value_scale; }
};

// Consecutive positions of one sequence, which are consecutive rows of the batch.
struct AttentionSegment {
  std::int32_t first_row = 0;
  std::int32_t rows = 0;
  std::int32_t first_position = 0;
  // Where page 0 of the sequence is in `AttentionArgs::pages`. With a sliding window, the table may lack the
  // pages that no query sees, and this may then be negative.
  std::int32_t first_page = 0;
};

// The entries chosen for sparse attention. Row r attends only to those listed from positions[r * most] on:
// `most` of them, or all that it sees if those are fewer.
struct Selection {
  DeviceInts positions;
  int most = 0;
  // Above 1, the list is of complete groups of this many positions, and a row attends to its unfinished group
  // as well.
  int group = 1;
};

// The queries of sparse attention's indexer. The index score of a key is the sum over the heads of weight *
// relu(query . key).
struct IndexQueries {
  Tensor queries;
  Tensor weights;  // [rows, heads]. If empty, every weight is 1.
};

// The arguments of causal attention, of each segment over its sequence. The segments are in order of their
// rows, and their own keys are in the KV cache already.
struct AttentionArgs {
  DeviceSpan<AttentionSegment> segments;
  DeviceInts pages;
  KvCache cache;
  float scale = 1;
  int window = 0;  // The sliding window, the query's own position included. 0 is no window.
  // Only PagedAttention reads the rest, and each may be empty.
  Tensor sinks;  // By head, a logit that takes part in the softmax and has no value.
  Selection selection;
  // One softmax over two caches takes two calls. The first writes each head's log-sum-exp of the scores here,
  // as [rows, heads]. The second `resumes` from that and from the first's output.
  Tensor log_sums;
  bool resumes = false;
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
