#include "engine/coordinator/step_manager.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

namespace moiety {
namespace {

// A request that takes down every rank that it touches must not be tried for ever.
constexpr int kMaxAttempts = 16;

// How long a step waits for a token mask. A caller computes one in a fraction of a step, so without the wait
// its sequence would miss every other step.
constexpr Seconds kMaskWait{0.012};

void AddToPlan(ScheduledChunk& work, int lookback, StepPlan& plan) {
  const Sequence& sequence = *work.sequence;
  const int end = work.positions.end();
  Chunk& chunk = plan.chunks.emplace_back();
  std::optional<SampleRequest>& request = plan.sample_requests.emplace_back();
  chunk.tokens.assign(sequence.tokens.begin() + work.positions.first, sequence.tokens.begin() + end);
  chunk.first_position = work.positions.first;
  chunk.prompt_len = sequence.prompt_len;
  chunk.cache = std::move(work.cache);
  chunk.earlier_tokens.assign(sequence.tokens.begin() + std::max(0, work.positions.first - lookback),
                              sequence.tokens.begin() + work.positions.first);
  if (!sequence.embeddings.empty()) {
    const auto row = [&](int position) {
      return sequence.embeddings.begin() +
             std::ssize(sequence.embeddings) / sequence.prompt_len * std::min(position, sequence.prompt_len);
    };
    chunk.embeddings.values.assign(row(work.positions.first), row(end));
  }
  if (sequence.reports_positions()) {
    chunk.outputs = std::clamp(end - sequence.furthest, 0, work.positions.count);
  } else {
    chunk.outputs = end == Count(sequence.tokens) ? 1 : 0;
  }
  if (!sequence.params || chunk.outputs == 0) return;
  request = SampleRequest{*sequence.params, end, sequence.prompt_len};
  request->scored.assign(sequence.tokens.begin() + end - chunk.outputs + 1,
                         sequence.tokens.begin() + std::min(end + 1, Count(sequence.tokens)));
  if (end < Count(sequence.tokens)) return;
  if (HasPenalties(*sequence.params)) request->history = sequence.tokens;
  request->allowed = sequence.allowed;
}

}  // namespace

StepManager::StepManager(StepManagerConfig config)
    : config_(std::move(config)),
      scheduler_(config_.layout.limits, config_.layout.cache, Count(config_.layout.stages),
                 config_.prefix_caching),
      overlap_(config_.overlap) {}

void StepManager::Add(Sequence sequence) {
  const RequestId id = sequence.id;
  sequence.arrival_seconds = now_.count();
  scheduler_.Add(sequences_.emplace(id, std::move(sequence)).first->second);
}

void StepManager::Allow(RequestId id, TokenMask allowed) {
  const auto found = sequences_.find(id);
  if (found != sequences_.end() && found->second.awaits_mask()) found->second.allowed = std::move(allowed);
  masks_due_.erase(id);
}

void StepManager::Tick(Seconds elapsed) {
  now_ += elapsed;
  std::erase_if(masks_due_, [&](const auto& entry) { return entry.second <= now_; });
}

void StepManager::Cancel(RequestId id) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return;
  found->second.cancelled = true;
  // A rank may be writing to its pages, so a sequence in flight goes when its steps have ended.
  if (!found->second.in_flight()) Forget(found->second);
}

void StepManager::Forget(Sequence& sequence) {
  scheduler_.Remove(sequence);
  masks_due_.erase(sequence.id);
  sequences_.erase(RequestId{sequence.id});
}

void StepManager::Fail(Sequence& sequence, const std::string& reason) {
  outputs_.push_back({.id = sequence.id, .finish_reason = FinishReason::kUnavailable, .error = reason});
  Forget(sequence);
}

void StepManager::FailAll(const std::string& reason) {
  while (!sequences_.empty()) Fail(sequences_.begin()->second, reason);
}

void StepManager::Begin(std::uint32_t epoch, const Roles& roles) {
  epoch_ = epoch;
  roles_ = roles;
  for (std::vector<int>& ranks : answering_ranks_) ranks.clear();
  for (const int rank : RanksWhere(roles, [&](const Role& role) { return Answers(role); })) {
    const int replica = roles[rank].value_or(Role()).replica;
    answering_ranks_.resize(std::max(Count(answering_ranks_), replica + 1));
    answering_ranks_[replica].push_back(rank);
  }
  for (int replica = 0; replica < Count(answering_ranks_); ++replica) {
    stats_.replayed_requests += scheduler_.SetRunning(replica, !answering_ranks_[replica].empty());
  }
}

void StepManager::LoseReplica(int replica) {
  if (replica < Count(answering_ranks_)) stats_.replayed_requests += scheduler_.SetRunning(replica, false);
}

void StepManager::Abandon() {
  std::set<RequestId> interrupted;
  for (const Step& step : std::exchange(in_flight_, {})) {
    for (const std::vector<ScheduledChunk>& replica : step.work) {
      for (const ScheduledChunk& work : replica) interrupted.insert(work.sequence->id);
    }
  }
  for (const RequestId id : interrupted) {
    Sequence& sequence = sequences_.at(id);
    scheduler_.OnAbandon(sequence);
    if (sequence.cancelled) {
      Forget(sequence);
    } else if (++sequence.abandoned == kMaxAttempts) {
      Fail(sequence,
           fmt::format("ranks were lost {} times in a row while they computed this request", kMaxAttempts));
    }
  }
}

std::vector<std::optional<StepPlan>> StepManager::Plan(bool reports_load) {
  if (sequences_.empty() || !masks_due_.empty() || in_flight_.size() >= config_.layout.stages.size())
    return {};
  Step step{.id = {epoch_, planned_ + 1}, .work = scheduler_.Schedule()};
  std::vector<StepPlan> by_replica(step.work.size());
  for (int replica = 0; replica < Count(step.work); ++replica) {
    int tokens = 0;
    for (ScheduledChunk& work : step.work[replica]) {
      if (!work.sequence->report) OnFirstStep(work);
      AddToPlan(work, config_.lookback, by_replica[replica]);
      tokens += work.positions.count;
    }
    step.most_tokens = std::max(step.most_tokens, tokens);
  }
  if (step.most_tokens == 0) return {};
  ++planned_;
  step.micro_batches = overlap_.MicroBatches(step.most_tokens);

  std::vector<std::optional<StepPlan>> plans(roles_.size());
  for (int rank = 0; rank < Count(roles_); ++rank) {
    const std::optional<Role>& role = roles_[rank];
    if (!role) continue;
    StepPlan& plan = plans[rank].emplace(StepPlan{step.id, {}, {}, step.micro_batches, reports_load});
    if (role->attends()) plan.chunks = by_replica[role->replica].chunks;
    for (Chunk& chunk : plan.chunks) {
      if (role->stage > 0) chunk.embeddings = {};
    }
    if (Answers(*role)) plan.sample_requests = by_replica[role->replica].sample_requests;
    ++step.awaited;
  }
  step.results.resize(roles_.size());
  in_flight_.push_back(std::move(step));
  return plans;
}

void StepManager::OnFirstStep(const ScheduledChunk& work) {
  Sequence& sequence = *work.sequence;
  sequence.report = {work.positions.first, now_.count() - sequence.arrival_seconds};
  stats_.prompt_tokens += sequence.prompt_len;
  stats_.cached_tokens += work.positions.first;
}

bool StepManager::Awaits(int rank, StepId id) const {
  const auto step = std::ranges::find(in_flight_, id, &Step::id);
  return step != in_flight_.end() && rank < Count(roles_) && roles_[rank] && !step->results[rank];
}

bool StepManager::OnResult(int rank, StepResult result) {
  const auto step = std::ranges::find(in_flight_, result.id, &Step::id);
  const Role role = roles_[rank].value_or(Role());
  if (result.chunks.size() != (Answers(role) ? step->work[role.replica].size() : 0)) return false;
  step->results[rank] = std::move(result);
  --step->awaited;
  for (; !in_flight_.empty() && in_flight_.front().awaited == 0; in_flight_.pop_front())
    Commit(in_flight_.front());
  return true;
}

void StepManager::Commit(Step& step) {
  ++stats_.steps;
  stats_.overlapped_steps += step.micro_batches - 1;
  std::int64_t shards = 0;
  std::int64_t step_us = 0;
  std::int64_t computing_us = 0;
  for (const std::optional<StepResult>& result : step.results) {
    if (!result) continue;
    shards += result->shards_touched;
    step_us = std::max(step_us, result->step_us);
    computing_us = std::max(computing_us, result->step_us - result->waiting_us);
  }
  stats_.experts_touched += shards / config_.layout.expert_slices;
  overlap_.Record(step.most_tokens, step.micro_batches, step_us, step_us - computing_us);

  for (int replica = 0; replica < Count(step.work); ++replica) {
    for (int i = 0; i < Count(step.work[replica]); ++i) {
      const ScheduledChunk& work = step.work[replica][i];
      Sequence& sequence = *work.sequence;
      sequence.computed = work.positions.end();
      scheduler_.OnCommit(sequence);
      if (sequence.cancelled) {
        if (!sequence.in_flight()) Forget(sequence);
        continue;
      }
      const int rank = answering_ranks_[replica][AnsweringSlice(i, config_.layout.tensor_slices)];
      Output output = Advance(work, std::move(step.results[rank].value().chunks[i]));
      if (output.finished()) Forget(sequence);
      if (!output.empty()) outputs_.push_back(std::move(output));
    }
  }
}

Output StepManager::Advance(const ScheduledChunk& work, ChunkResult result) {
  Sequence& sequence = *work.sequence;
  stats_.computed_tokens += work.positions.count;
  if (sequence.computed > sequence.furthest) sequence.abandoned = 0;
  sequence.furthest = std::max(sequence.furthest, sequence.computed);
  Output output{.id = sequence.id};
  PromptReport& report = sequence.report.value();
  std::ranges::move(result.scores, std::back_inserter(report.logprobs));

  if (!sequence.params) {
    output.logits = std::move(result.logits.values);
    if (sequence.uncomputed() == 0) output.finish_reason = FinishReason::kLength;
  } else if (result.token && std::ranges::none_of(report.logprobs, &std::vector<Logprob>::empty)) {
    ++stats_.generated_tokens;
    if (Count(sequence.tokens) == sequence.prompt_len) output.prompt = std::exchange(report, {});
    if (sequence.allowed) {
      sequence.allowed->clear();
      masks_due_[sequence.id] = now_ + kMaskWait;
    }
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

FinishReason StepManager::ReasonToFinish(const Sequence& sequence, const SamplingParams& params) const {
  const auto among = [&](const std::vector<TokenId>& tokens) {
    return std::ranges::count(tokens, sequence.tokens.back()) > 0;
  };
  if (among(params.stop_token_ids) || (!params.ignore_eos && among(config_.end_tokens)))
    return FinishReason::kStop;
  const int length = Count(sequence.tokens);
  const bool full = length >= config_.max_model_len || length - sequence.prompt_len == params.max_tokens;
  return full ? FinishReason::kLength : FinishReason::kNone;
}

EngineStats StepManager::stats() const {
  EngineStats stats = stats_;
  stats.preemptions = scheduler_.preemptions();
  stats.waiting_requests = scheduler_.waiting();
  stats.running_requests = Count(sequences_) - stats.waiting_requests;
  stats.kv_cache_usage = scheduler_.cache_usage();
  return stats;
}

}  // namespace moiety
