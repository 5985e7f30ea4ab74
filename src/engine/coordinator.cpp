#include "engine/coordinator.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "engine/sampler.h"

namespace moiety {
namespace {

void AddToPlan(const Work& work, StepPlan& plan) {
  const Sequence& sequence = *work.sequence;
  const int end = sequence.computed + work.tokens;
  Chunk& chunk = plan.chunks.emplace_back();
  std::optional<Draw>& draw = plan.draws.emplace_back();
  chunk.tokens.assign(sequence.tokens.begin() + sequence.computed, sequence.tokens.begin() + end);
  chunk.first_position = sequence.computed;
  chunk.prompt_len = sequence.prompt_len;
  chunk.pages.assign(sequence.pages.begin(), sequence.pages.begin() + CeilDiv(end, kPageTokens));
  if (!sequence.params) {
    chunk.outputs = std::max(0, end - sequence.logits_delivered);
  } else if (end == Count(sequence.tokens)) {
    chunk.outputs = 1;
    draw = Draw{*sequence.params, end, sequence.prompt_len,
                HasPenalties(*sequence.params) ? sequence.tokens : std::vector<TokenId>()};
  }
}

}  // namespace

Coordinator::Coordinator(CoordinatorConfig config)
    : config_(std::move(config)), scheduler_(config_.replicas, config_.limits) {}

void Coordinator::Add(Sequence sequence) {
  const RequestId id = sequence.id;
  scheduler_.Add(sequences_.emplace(id, std::move(sequence)).first->second);
}

void Coordinator::Cancel(RequestId id) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return;
  found->second.cancelled = true;
  // A rank may be writing to its pages, so a sequence in flight goes when its step commits.
  if (!found->second.in_flight) Forget(found->second);
}

void Coordinator::Forget(Sequence& sequence) {
  scheduler_.Remove(sequence);
  sequences_.erase(RequestId{sequence.id});
}

std::vector<StepPlan> Coordinator::PlanStep() {
  if (sequences_.empty() || Count(in_flight_) >= config_.max_steps_in_flight) return {};
  std::vector<std::vector<Work>> work = scheduler_.Schedule();
  if (std::ranges::all_of(work, &std::vector<Work>::empty)) return {};

  const StepId id{config_.epoch, ++planned_};
  std::vector<StepPlan> plans(config_.replicas, StepPlan{.id = id});
  for (int rank = 0; rank < config_.replicas; ++rank) {
    for (const Work& item : work[rank]) {
      item.sequence->in_flight = true;
      AddToPlan(item, plans[rank]);
    }
  }
  in_flight_.push_back(
      {id, std::move(work), std::vector<std::optional<StepResult>>(plans.size()), Count(plans)});
  return plans;
}

std::vector<Output> Coordinator::OnResult(int rank, StepResult result) {
  const auto step = std::ranges::find(in_flight_, result.id, &Step::id);
  if (step == in_flight_.end() || step->results[rank]) return {};
  if (result.chunks.size() != step->work[rank].size()) {
    Fail<RankError>("rank {} answered {} of {} chunks", rank, result.chunks.size(), step->work[rank].size());
  }
  step->results[rank] = std::move(result);
  --step->awaited;

  std::vector<Output> outputs;
  for (; !in_flight_.empty() && in_flight_.front().awaited == 0; in_flight_.pop_front()) {
    Commit(in_flight_.front(), outputs);
  }
  return outputs;
}

void Coordinator::Commit(Step& step, std::vector<Output>& outputs) {
  ++stats_.steps;
  for (int rank = 0; rank < config_.replicas; ++rank) {
    StepResult& result = step.results[rank].value();
    stats_.experts_touched += result.experts_touched;
    for (int i = 0; i < Count(result.chunks); ++i) {
      Sequence& sequence = *step.work[rank][i].sequence;
      sequence.in_flight = false;
      if (sequence.cancelled) {
        Forget(sequence);
        continue;
      }
      Output output = Advance(step.work[rank][i], std::move(result.chunks[i]));
      if (output.finished()) Forget(sequence);
      if (!output.empty()) outputs.push_back(std::move(output));
    }
  }
}

Output Coordinator::Advance(const Work& work, ChunkResult result) {
  Sequence& sequence = *work.sequence;
  sequence.computed += work.tokens;
  stats_.computed_tokens += work.tokens;
  Output output{.id = sequence.id};

  if (!sequence.params) {
    output.logits = std::move(result.logits.values);
    sequence.logits_delivered = std::max(sequence.logits_delivered, sequence.computed);
    if (sequence.uncomputed() == 0) output.finish_reason = FinishReason::kLength;
  } else if (result.token) {
    ++stats_.generated_tokens;
    sequence.tokens.push_back(*result.token);
    output.token_ids = {*result.token};
    if (sequence.params->logprobs) output.logprobs = {std::move(result.logprobs)};
    output.finish_reason = ReasonToFinish(sequence, *sequence.params);
  } else if (sequence.uncomputed() == 0) {
    output.finish_reason = FinishReason::kError;
    output.error = fmt::format("the logits after {} tokens are not finite; the checkpoint may be damaged",
                               sequence.computed);
  }
  return output;
}

FinishReason Coordinator::ReasonToFinish(const Sequence& sequence, const SamplingParams& params) const {
  const auto among = [&](const std::vector<TokenId>& tokens) {
    return std::ranges::count(tokens, sequence.tokens.back()) > 0;
  };
  if (among(params.stop_token_ids) || (!params.ignore_eos && among(config_.end_tokens)))
    return FinishReason::kStop;
  const int length = Count(sequence.tokens);
  const bool full = length >= config_.max_model_len || length - sequence.prompt_len == params.max_tokens;
  return full ? FinishReason::kLength : FinishReason::kNone;
}

EngineStats Coordinator::stats() const {
  EngineStats stats = stats_;
  stats.preemptions = scheduler_.preemptions();
  return stats;
}

}  // namespace moiety
