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
  return fmt::format(
      "{} {}{}, top {} of {} experts, {}, {} scales and {} weights a token", shape.hidden,
      Name(TypeOf(shape.element)), kQuantized[static_cast<unsigned>(shape.quantize) % 4], shape.top_k,
      shape.experts,
      shape.order == Order::kByRank ? "by rank" : fmt::format("at most {} tokens", shape.max_tokens),
      shape.scale_words, shape.weight_cols);
}

void CheckShape(const DispatchShape& shape) {
  const bool by_rank = shape.order == Order::kByRank;
  RequireRange("the hidden size", shape.hidden, 1, kMaxHidden);
  RequireRange("the number of experts", shape.experts, 1, kMaxExpertCount);
  RequireRange("top_k", shape.top_k, 0, kMaxTopK);
  RequireRange("the most tokens per rank", shape.max_tokens, 0, kMaxRows);
  RequireRange("scale_words", shape.scale_words, 0, shape.quantize == Quantize::kNone ? kMaxHidden : 0);
  if (shape.weight_cols != 0)
    RequireRange("weight_cols", shape.weight_cols, by_rank ? shape.top_k : 0, by_rank ? shape.top_k : 0);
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

void CheckReceived(const DispatchShape& shape, int ranks, const Received& out) {
  const std::int64_t rows = std::ssize(out.source_tokens);
  if (shape.order == Order::kByExpert) {
    RequireSize("source_tokens", rows, std::int64_t{RoundUp(shape.experts, ranks)} * shape.max_tokens);
  } else {
    RequireSize("the received expert ids", out.expert_ids.size(), rows * shape.top_k);
    RequireSize("the received weights", out.weights.size(), rows * shape.weight_cols);
  }
  RequireSize("the received rows", out.rows.size(), rows * shape.received_row_bytes());
  RequireSize("the received scales", out.scales.size(), rows * shape.received_scale_words() * kWordBytes);
}

void CheckResults(const DispatchShape& shape, std::int64_t tokens, std::int64_t rows,
                  const Results& results) {
  const std::int64_t row_bytes = ResultRowBytes(results.element, results.hidden);
  RequireRoom("the results", results.rows.size(), rows * row_bytes);
  RequireSize("out", results.out.size(), tokens * row_bytes);
  for (const ConstBytes bias : results.biases) RequireSize("a bias", bias.size(), tokens * row_bytes);
  if (shape.order == Order::kByExpert) {
    RequireSize("expert_ids", results.expert_ids.size(), tokens * shape.top_k);
    RequireSize("weights", results.weights.size(), tokens * shape.top_k);
  } else {
    RequireRange("weight_cols", results.weight_cols, 0, kMaxTopK);
    RequireRoom("weights", results.weights.size(), rows * results.weight_cols);
    RequireSize("out_weights", results.out_weights.size(), tokens * results.weight_cols);
  }
}

void RefuseOneTooMany(std::string_view operation) {
  Fail<InvalidArgumentError>(
      "one {0} too many: at most 2 can be in flight, and the {0} before the last has not been finished",
      operation);
}

}  // namespace moiety::ep
