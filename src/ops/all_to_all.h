#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

// The messages of the dispatch/combine library in GPU memory, and the arguments of the kernels that write and
// read them.
//
// Rows are received in blocks: one for each expert, or one for each rank. A sender numbers its tokens within
// each block that they go to, so a receiver can place every row by itself. A token has a slot for each block
// that it could name: top_k of them, or one for each rank.

namespace moiety::all_to_all {

// How dispatch quantises rows. The values are in the order of ep::Quantize.
enum class Rounding { kNone, kFp8, kFp8PowerOfTwo, kFp8Ue8m0 };

// What a kernel reports to the host, which has not seen the counts.
enum class Fault : std::int32_t { kNone, kNoRoom, kBadRuns };

// The shape of one dispatch on one rank, and the layout of the state that it keeps for its combines.
struct Plan {
  int rank;
  int ranks;
  bool by_expert;
  int experts;
  int top_k;
  int weight_cols;
  int hidden;
  DType dtype;  // The type of the caller's rows.
  Rounding rounding;
  std::int64_t row_bytes;  // The size of a received row, after any quantisation.
  int scale_words;
  int tokens;
  std::int32_t* state;  // Counts and row numbers that outlive the messages.

  constexpr int local_experts() const { return CeilDiv(experts, ranks); }
  constexpr int local_blocks() const { return by_expert ? local_experts() : 1; }
  constexpr int slots() const { return by_expert ? top_k : ranks; }

  // The offset of each array within `state`, in 32-bit words.

  // [ranks]
  constexpr std::int64_t tokens_from() const { return 0; }
  // [local experts][ranks]
  constexpr std::int64_t expert_rows() const { return ranks; }
  // [local blocks][ranks + 1]
  constexpr std::int64_t starts() const { return ranks * (1 + std::int64_t{local_experts()}); }
  // [tokens][slots]
  constexpr std::int64_t numbers() const { return starts() + local_blocks() * std::int64_t{ranks + 1}; }
  // [tokens][top_k]
  constexpr std::int64_t ids() const { return numbers() + std::int64_t{tokens} * slots(); }

  constexpr std::int64_t state_words() const { return ids() + std::int64_t{tokens} * top_k; }
};

// The layout of a dispatch message: the byte offset of each array, and the total size. The message starts
// with the number of tokens in each block.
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

// The type and width of the rows that combine carries.
struct ResultShape {
  DType dtype;
  int hidden;
  int weight_cols;
};

// The layout of a combine message with room for `block_rows` rows in each block: byte offsets, and the total
// size. The message starts with a copy of the sender's Plan::starts array.
struct ResultMessage {
  constexpr ResultMessage(const Plan& plan, const ResultShape& shape, std::int64_t block_rows)
      : weights(std::int64_t{4} * plan.local_blocks() * (plan.ranks + 1)),
        rows(RoundUp(weights + 4 * block_rows * shape.weight_cols, 16)),
        bytes(rows + plan.local_blocks() * block_rows * RowBytes(shape.dtype, shape.hidden)) {}

  std::int64_t weights, rows, bytes;
};

// The messages received, indexed by sender. A size is the number of tokens (dispatch) or of rows in a block
// (combine), and is negative for a rank that is left out.
struct Inboxes {
  const std::byte* const* boxes;
  const std::int32_t* sizes;
};

// The arguments for packing a dispatch message into `outbox`. The inputs are the fields of ep::Tokens.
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

// The arguments for counting the rows that have arrived, into the plan's state.
struct CountTokens {
  Plan plan;
  Inboxes inboxes;
};

// The arguments for unpacking dispatch messages. The outputs are the fields of ep::Received.
struct ReceiveTokens {
  Plan plan;
  Inboxes inboxes;
  int block_rows;
  std::byte* rows;
  std::int32_t* scales;
  std::int32_t* source_tokens;
  std::int64_t* expert_ids;
  float* weights;
  Fault* fault;  // Set if a row does not fit its block.
};

// The arguments for packing the experts' results into a combine message in `outbox`.
struct SendResults {
  Plan plan;
  ResultShape shape;
  int block_rows;
  const std::byte* rows;
  const float* weights;
  std::byte* outbox;
};

inline constexpr int kMaxBiases = 2;

// The arguments for summing each token's results from the combine messages. The arrays are the fields of
// ep::Results that SendResults does not take.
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

// Consecutive opaque rows, for one expert and one rank. A message of such rows is a RowRun for each
// [rank][local expert], and then the rows.
struct RowRun {
  std::int64_t first = 0;
  std::int64_t rows = 0;
};

// The copy of one run.
struct RunMove {
  const std::byte* source;  // Null stands for zeros.
  RowRun target;
  std::int64_t earlier_rows;  // Those of all moves before this one.
};

// The sizes and the working memory of one all-to-all of opaque rows.
struct RawPlan {
  int rank;
  int ranks;
  int local;  // Experts on each rank.
  std::int64_t row_bytes;
  std::int64_t capacity;  // The most rows in a message.
  RunMove* moves;         // [runs]
  Fault* fault;           // Set if runs overlap or do not fit. No row is moved then.

  constexpr int runs() const { return ranks * local; }
  constexpr std::int64_t rows_offset() const { return runs() * std::int64_t{sizeof(RowRun)}; }
};

// The arguments for packing runs of the caller's rows into `outbox`.
struct SendRuns {
  RawPlan plan;
  RowRun* runs;                // [ranks][local]. Written if there are `counts`, and otherwise read.
  const std::int64_t* counts;  // [experts]
  int experts;
  const std::int64_t* starts;  // [experts], or null for no gaps.
  const std::byte* rows;
  std::int64_t room;  // The rows in `rows`.
  std::byte* outbox;
};

// The arguments for unpacking the peers' runs into the caller's rows.
struct ReceiveRuns {
  RawPlan plan;
  RowRun* runs;                // [ranks][local]. Written if there are `counts`, and otherwise read.
  std::int32_t* counts;        // [local][ranks]
  const std::int64_t* starts;  // [local] or [local][ranks], or null for no gaps.
  bool starts_by_source;
  Inboxes inboxes;
  std::byte* rows;
  std::int64_t room;
};

}  // namespace moiety::all_to_all
