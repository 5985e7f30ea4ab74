#include "ep/library/checks.h"

namespace moiety::ep {

std::int64_t ResultRowBytes(Element element, int hidden) {
  RequireSummable(element);
  RequireRange("the hidden size", hidden, 1, kMaxHidden);
  return SizeOf(TypeOf(element)) * hidden;
}

std::string Describe(const DispatchShape& shape) {
  constexpr const char* kQuantized[] = {"", ", sent as FP8", ", sent as FP8 with round scales",
                                        ", sent as FP8 with UE8M0 scales"};
  std::string layout = shape.order == Order::kByRank ? "by rank" : "by expert";
  if (shape.order == Order::kExpanded) layout = fmt::format("expanded to multiples of {}", shape.alignment);
  if (shape.max_tokens != 0) layout += fmt::format(", at most {} tokens", shape.max_tokens);
  return fmt::format("{} {}{}, top {} of {} experts, {}, {} scales and {} weights a token", shape.hidden,
                     Name(TypeOf(shape.element)), kQuantized[static_cast<unsigned>(shape.quantize) % 4],
                     shape.top_k, shape.experts, layout, shape.scale_words, shape.weight_cols);
}

void CheckShape(const DispatchShape& shape) {
  const int weight_cols = shape.order == Order::kByExpert ? 0 : shape.top_k;
  RequireRange("the order", static_cast<int>(shape.order), 0, static_cast<int>(Order::kExpanded));
  RequireRange("the hidden size", shape.hidden, 1, kMaxHidden);
  RequireRange("the number of experts", shape.experts, 1, kMaxExpertCount);
  RequireRange("top_k", shape.top_k, 0, kMaxTopK);
  RequireRange("the most tokens per rank", shape.max_tokens, 0, kMaxRows);
  RequireRange("scale_words", shape.scale_words, 0, shape.quantize == Quantize::kNone ? kMaxHidden : 0);
  RequireRange("the alignment", shape.alignment, 1, kMaxRows);
  if (shape.weight_cols != 0) RequireRange("weight_cols", shape.weight_cols, weight_cols, weight_cols);
  if (shape.quantize != Quantize::kNone) RequireSummable(shape.element);
}

void CheckTokens(const DispatchShape& shape, const Tokens& tokens, int ranks) {
  CheckShape(shape);
  if (shape.order == Order::kByExpert && tokens.count > shape.max_tokens) {
    Fail<InvalidArgumentError>("there are {} tokens, but at most {} per rank were declared", tokens.count,
                               shape.max_tokens);
  }
  RequireRange("the number of tokens", tokens.count, 0, kMaxRows);
  const std::int64_t count = tokens.count;
  RequireSize("rows", tokens.rows.size(), count * shape.hidden * SizeOf(TypeOf(shape.element)));
  RequireSize("expert_ids", tokens.expert_ids.size(), count * shape.top_k);
  RequireSize("scales", tokens.scales.size(), count * shape.scale_words * kWordBytes);
  RequireSize("weights", tokens.weights.size(), count * shape.weight_cols);
  if (!tokens.per_expert.empty()) {
    RequireSize("per_expert", tokens.per_expert.size(), shape.order == Order::kByRank ? shape.experts : 0);
  }
  if (!tokens.to_rank.empty())
    RequireSize("to_rank", tokens.to_rank.size(), shape.order == Order::kByRank ? count * ranks : 0);
}

std::int64_t ReceivedRows(const DispatchShape& shape, const Received& out) {
  return shape.order == Order::kExpanded ? std::ssize(out.rows) / shape.received_row_bytes()
                                         : std::ssize(out.source_tokens);
}

void CheckReceived(const DispatchShape& shape, int ranks, const Received& out) {
  const std::int64_t tokens = std::ssize(out.source_tokens);
  const std::int64_t rows = ReceivedRows(shape, out);
  if (shape.order == Order::kByExpert) {
    RequireSize("source_tokens", rows, std::int64_t{RoundUp(shape.experts, ranks)} * shape.max_tokens);
    RequireRange("scale_stride", out.scale_stride, 0, 0);
  } else {
    const int weights = shape.order == Order::kByRank ? shape.weight_cols : std::min(shape.weight_cols, 1);
    RequireSize("the received expert ids", out.expert_ids.size(), tokens * shape.top_k);
    RequireSize("the received weights", out.weights.size(), rows * weights);
    if (out.scale_stride != 0) RequireRange("scale_stride", out.scale_stride, rows, INT32_MAX);
    if (!out.origins.empty()) {
      RequireSize("origins", out.origins.size(), tokens * (2 + shape.top_k));
      RequireRange("the most tokens per rank", shape.max_tokens, 0, INT32_MAX / ranks);
    }
  }
  RequireSize("the received rows", out.rows.size(), rows * shape.received_row_bytes());
  RequireSize("the received scales", out.scales.size(),
              std::max(rows, out.scale_stride) * shape.received_scale_words() * kWordBytes);
}

void CheckResults(const DispatchShape& shape, std::int64_t tokens, std::int64_t rows,
                  const Results& results) {
  const std::int64_t row_bytes = ResultRowBytes(results.element, results.hidden);
  RequireRoom("the results' array of bytes", results.rows.size(), rows * row_bytes);
  RequireSize("out", results.out.size(), tokens * row_bytes);
  for (const ConstBytes bias : results.biases) RequireSize("a bias", bias.size(), tokens * row_bytes);
  const Reduction last = shape.order == Order::kExpanded ? Reduction::kBySlot
                         : shape.order == Order::kByRank ? Reduction::kByLastSlot
                                                         : Reduction::kByRank;
  RequireRange("the reduction", static_cast<int>(results.reduction), 0, static_cast<int>(last));
  if (shape.order == Order::kByExpert) {
    RequireSize("expert_ids", results.expert_ids.size(), tokens * shape.top_k);
    RequireSize("weights", results.weights.size(), tokens * shape.top_k);
    return;
  }
  RequireRange("weight_cols", results.weight_cols, 0, kMaxTopK);
  const bool has_a_weight_per_row = shape.order == Order::kExpanded && results.weight_cols != 0;
  if (has_a_weight_per_row) RequireRange("weight_cols", results.weight_cols, shape.top_k, shape.top_k);
  RequireRoom("weights", results.weights.size(), has_a_weight_per_row ? rows : rows * results.weight_cols);
  RequireSize("out_weights", results.out_weights.size(), tokens * results.weight_cols);
}

const RawShape& CheckedRawShape(const RawShape& shape, int ranks) {
  RequireRange("the number of ranks", ranks, 1, kMaxRanks);
  RequireRange("the number of experts", shape.experts, 1, kMaxExpertCount);
  RequireRange("max_rows", shape.max_rows, 1, (1 << 30) / ranks);
  RequireRange("row_bytes", shape.row_bytes, 1, 1 << 30);
  RequireRange("result_bytes", shape.result_bytes, 1, 1 << 30);
  return shape;
}

void CheckRawLayout(const RawShape& shape, int ranks, std::span<const std::int64_t> rows_per_expert,
                    const RawLayout& layout) {
  const int local = CeilDiv(shape.experts, ranks);
  RequireSize("rows_per_expert", rows_per_expert.size(), shape.experts);
  if (!layout.send_starts.empty()) RequireSize("send_starts", layout.send_starts.size(), shape.experts);
  if (!layout.received_starts.empty() && Count(layout.received_starts) != local)
    RequireSize("received_starts", layout.received_starts.size(), std::int64_t{local} * ranks);
}

void RefuseOneTooMany(std::string_view operation) {
  Fail<InvalidArgumentError>(
      "one {0} too many: at most 2 can be in flight, and the {0} before the last has not been finished",
      operation);
}

}  // namespace moiety::ep
