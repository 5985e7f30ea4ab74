#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

// The messages of the dispatch/combine library in GPU memory, and the arguments of what writes and reads
// them.
//
// Rows are received in blocks: one for each expert, or one for each rank. A sender numbers its tokens within
// each block that they go to, so a receiver can place every row by itself. A token has a slot for each block
// that it could name: top_k of them, or one for each rank.

namespace moiety::all_to_all {

// In the order of ep::Quantize.
enum class Rounding { kNone, kFp8, kFp8PowerOfTwo, kFp8Ue8m0 };

// One dispatch of one rank.
struct Plan {
  int rank;
  int ranks;
  bool by_expert;
  int experts;
  int top_k;
  int weight_cols;
  int hidden;
  DType dtype;  // Of the caller's rows.
  Rounding rounding;
  std::int64_t row_bytes;  // As they are received.
  int scale_words;
  int tokens;
  std::int32_t* state;  // What outlives the messages.

  constexpr int local_experts() const { return CeilDiv(experts, ranks); }
  constexpr int local_blocks() const { return by_expert ? local_experts() : 1; }
  constexpr int slots() const { return by_expert ? top_k : ranks; }

  // The parts of the state, in words.
  constexpr std::int64_t tokens_from() const { return 0; }      // [ranks]
  constexpr std::int64_t expert_rows() const { return ranks; }  // [local experts][ranks]
  constexpr std::int64_t starts() const {
    return ranks * (1 + std::int64_t{local_experts()});
  }  // [local blocks][ranks + 1]
  constexpr std::int64_t numbers() const {
    return starts() + local_blocks() * std::int64_t{ranks + 1};
  }  // [tokens][slots]
  constexpr std::int64_t ids() const {
    return numbers() + std::int64_t{tokens} * slots();
  }  // [tokens][top_k]
  constexpr std::int64_t state_words() const { return ids() + std::int64_t{tokens} * top_k; }
};

// Where the parts of a dispatch message lie, in bytes. It starts with the count of each block.
struct TokenMessage {
  constexpr TokenMessage(const Plan& plan, std::int64_t tokens)
      : per_expert(std::int64_t{4} * plan.ranks * plan.local_blocks()),
        numbers(per_expert + std::int64_t{4} * plan.ranks * plan.local_experts()),
        ids(numbers + 4 * tokens * plan.slots()),
        weights(ids + 4 * tokens * plan.top_k),
        scales(weights + 4 * tokens * plan.weight_cols),
        rows(RoundUp(scales + 4 * tokens * plan.scale_words, 16)),
        bytes(rows + tokens * plan.row_bytes) {}

  std::int64_t per_expert, numbers, ids, weights, scales, rows, bytes;
};

struct ResultShape {
  DType dtype;
  int hidden;
  int weight_cols;
};

// The same for a combine message, with room for so many rows in each block. It starts with the sender's
// starts.
struct ResultMessage {
  constexpr ResultMessage(const Plan& plan, const ResultShape& shape, std::int64_t block_rows)
      : weights(std::int64_t{4} * plan.local_blocks() * (plan.ranks + 1)),
        rows(RoundUp(weights + 4 * block_rows * shape.weight_cols, 16)),
        bytes(rows + plan.local_blocks() * block_rows * RowBytes(shape.dtype, shape.hidden)) {}

  std::int64_t weights, rows, bytes;
};

// By rank. A size is the number of tokens, or of rows in a block, and is negative for a rank that is left
// out.
struct Inboxes {
  const std::byte* const* boxes;
  const std::int32_t* sizes;
};

// The fields of ep::Tokens.
struct SendTokens {
  Plan plan;
  const std::byte* rows;
  const std::int64_t* expert_ids;
  const std::int32_t* scales;
  const float* weights;
  const std::uint8_t* to_rank;
  const std::int32_t* per_expert;
  std::byte* outbox;
};

struct CountTokens {
  Plan plan;
  Inboxes inboxes;
};

// The fields of ep::Received.
struct ReceiveTokens {
  Plan plan;
  Inboxes inboxes;
  int block_rows;
  std::byte* rows;
  std::int32_t* scales;
  std::int32_t* source_tokens;
  std::int64_t* expert_ids;
  float* weights;
  std::int32_t* overflow;  // Is set if a row has no room.
};

struct SendResults {
  Plan plan;
  ResultShape shape;
  int block_rows;
  const std::byte* rows;
  const float* weights;
  std::byte* outbox;
};

inline constexpr int kMaxBiases = 2;

// The other fields of ep::Results.
struct SumResults {
  Plan plan;
  ResultShape shape;
  Inboxes inboxes;
  const std::int64_t* expert_ids;
  const float* weights;
  const std::byte* biases[kMaxBiases];
  std::byte* out;
  float* out_weights;
};

}  // namespace moiety::all_to_all
