#include "engine/coordinator/step_manager.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

#include "engine/coordinator/token_masks.h"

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
  plan.requests.push_back(sequence.id);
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
  if (end < Count(sequence.tokens)) chunk.next_token = sequence.tokens[end];
  if (sequence.reports_positions()) {
    chunk.outputs = std::clamp(end - sequence.furthest, 0, work.positions.count);
  } else {
    chunk.outputs = end == Count(sequence.tokens) ? 1 : 0;
  }
  if (!sequence.params || chunk.outputs == 0) return;
  request = SampleRequest{*sequence.params, end, sequence.prompt_len};
  request->params.bad_words_token_ids.clear();  // The masks stand for them.
  request->scored.assign(sequence.tokens.begin() + end - chunk.outputs + 1,
                         sequence.tokens.begin() + std::min(end + 1, Count(sequence.tokens)));
  if (!work.samples()) return;
  if (HasPenalties(*sequence.params)) request->history = sequence.tokens;
  request->allowed = work.masks;
  request->draft = work.draft;
  request->mtp_drafts = work.mtp_drafts;
  request->draft_logits = sequence.draft_logits;
  chunk.tokens.insert(chunk.tokens.end(), work.draft.begin(), work.draft.end());
  chunk.drafts = Count(work.draft);
  chunk.outputs += chunk.drafts;
}

}  // namespace

StepManager::StepManager(StepManagerConfig config)
    : config_(std::move(config)),
      scheduler_(config_.layout.limits, config_.layout.cache, Count(config_.layout.stages),
                 config_.prefix_caching, config_.transfers, config_.chunks),
      overlap_(config_.overlap),
      stops_{config_.max_model_len, config_.end_tokens},
      drafts_(config_.draft_method, config_.layout.limits.max_draft, config_.adapts_drafts, stops_) {
  stats_.accepted_tokens_per_position.resize(config_.layout.limits.max_draft);
}

void StepManager::Add(Sequence sequence) {
  const RequestId id = sequence.id;
  sequence.arrival_seconds = now_.count();
  scheduler_.Add(sequences_.emplace(id, std::move(sequence)).first->second);
}

void StepManager::Allow(RequestId id, Allowance allowance) {
  masks_due_.erase(id);
  const auto found = sequences_.find(id);
  if (found == sequences_.end() || !found->second.awaits_mask()) return;
  found->second.masks = std::move(allowance.masks);
  drafts_.drafter().Adopt(found->second, allowance.draft);
}

void StepManager::Tick(Seconds elapsed) {
  now_ += elapsed;
  scheduler_.transfers().Tick(elapsed, /*is_idle=*/!in_flight());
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
  drafts_.drafter().Forget(sequence);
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
  for (int rank = 0; rank < Count(roles); ++rank) {
    if (const std::optional<Role>& role = roles[rank]) rank_of_part_[{role->replica, PartOf(*role)}] = rank;
  }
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
  const int mtp_passes = drafts_.AddDrafts(step.work, scheduler_);
  std::vector<StepPlan> by_replica(step.work.size());
  for (int replica = 0; replica < Count(step.work); ++replica) {
    int tokens = 0;
    for (ScheduledChunk& work : step.work[replica]) {
      if (!work.sequence->report) OnFirstStep(work);
      if (work.samples()) work.masks = MasksFor(*work.sequence, work.draft, stops_, config_.vocab_size);
      AddToPlan(work, config_.lookback, by_replica[replica]);
      tokens += work.positions.count + Count(work.draft);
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
    if (role->stage + 1 == Count(config_.layout.stages)) plan.mtp_passes = mtp_passes;
    if (role->attends()) {
      plan.chunks = by_replica[role->replica].chunks;
      plan.requests = by_replica[role->replica].requests;
    }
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

std::vector<std::pair<int, Message>> StepManager::TakeTransfers() {
  scheduler_.AdvanceTransfers();
  std::vector<std::pair<int, Message>> messages;
  for (KvTransfers::Outgoing& each : scheduler_.transfers().TakeMessages())
    messages.emplace_back(rank_of_part_.at({each.replica, each.part}), std::move(each.message));
  return messages;
}

bool StepManager::OnTransfer(const Role& role, Message answer) {
  KvTransfers& transfers = scheduler_.transfers();
  if (auto* read = std::get_if<CacheRead>(&answer))
    return transfers.Receive(role.replica, PartOf(role), std::move(*read));
  return transfers.Receive(role.replica, std::get<CacheWritten>(answer));
}

void StepManager::OnFirstStep(const ScheduledChunk& work) {
  Sequence& sequence = *work.sequence;
  sequence.report = {work.positions.first, now_.count() - sequence.arrival_seconds};
  stats_.prompt_tokens += sequence.given_len();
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
  for (int i = 0; i < Count(result.chunks); ++i) {
    const ScheduledChunk& work = step->work[role.replica][i];
    if (Count(result.chunks[i].draws) != (work.samples() ? Count(work.draft) + 1 : 0)) return false;
  }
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
  for (const std::optional<StepResult>& result : step.results) shards += result ? result->shards_touched : 0;
  stats_.experts_touched += shards / config_.layout.expert_slices;
  RecordTime(step);

  for (int replica = 0; replica < Count(step.work); ++replica) {
    for (int i = 0; i < Count(step.work[replica]); ++i) {
      const ScheduledChunk& work = step.work[replica][i];
      Sequence& sequence = *work.sequence;
      const int rank = answering_ranks_[replica][AnsweringSlice(i, config_.layout.tensor_slices)];
      ChunkResult& result = step.results[rank].value().chunks[i];
      // In attention, a draft token that is not finite spoils the rows before it too. They are computed again
      // without it.
      const bool is_spoilt = !work.draft.empty() && !std::ranges::all_of(result.draws, [](const Draw& draw) {
        return draw.token.has_value();
      });
      sequence.refuses_drafts |= is_spoilt;
      sequence.computed = is_spoilt ? work.positions.first : work.positions.end();
      Output output = sequence.cancelled || is_spoilt ? Output() : Advance(work, std::move(result));
      scheduler_.OnCommit(work);
      if (output.finished() || (sequence.cancelled && !sequence.in_flight())) Forget(sequence);
      if (!output.empty()) outputs_.push_back(std::move(output));
    }
  }
}

void StepManager::RecordTime(const Step& step) {
  std::int64_t step_us = 0;
  std::int64_t computing_us = 0;
  for (const std::optional<StepResult>& result : step.results) {
    if (!result) continue;
    step_us = std::max(step_us, result->step_us);
    computing_us = std::max(computing_us, result->step_us - result->waiting_us);
  }
  overlap_.Record(step.most_tokens, step.micro_batches, step_us, step_us - computing_us);
  drafts_.RecordTime(step.work, step_us);
  scheduler_.RecordTime(step.work, std::chrono::microseconds(step_us));
}

Output StepManager::Advance(const ScheduledChunk& work, ChunkResult result) {
  Sequence& sequence = *work.sequence;
  Output output{.id = sequence.id, .logits = std::move(result.logits.values)};
  PromptReport& report = sequence.report.value();
  std::ranges::move(result.scores, std::back_inserter(report.logprobs));
  if (work.samples() && std::ranges::none_of(report.logprobs, &std::vector<Logprob>::empty)) {
    const bool is_first = sequence.new_tokens() == 0;
    TakeDraws(work, result.draws, output);
    if (is_first && !output.token_ids.empty()) output.prompt = std::exchange(report, {});
  }
  stats_.computed_tokens += sequence.computed - work.positions.first;
  if (sequence.computed > sequence.furthest) sequence.abandoned = 0;
  sequence.furthest = std::max(sequence.furthest, sequence.computed);

  if (output.finished()) return output;
  if (sequence.uncomputed() > 0) {
    if (!output.token_ids.empty()) PrepareNextTokens(work, result.mtp_draft, output);
  } else if (!sequence.params) {
    output.finish_reason = FinishReason::kLength;
  } else {
    output.finish_reason = FinishReason::kError;
    output.error = fmt::format("the logits after {} tokens are not finite; the checkpoint may be damaged",
                               sequence.computed);
  }
  return output;
}

void StepManager::TakeDraws(const ScheduledChunk& work, std::span<Draw> draws, Output& output) {
  Sequence& sequence = *work.sequence;
  const SamplingParams& params = sequence.params.value();
  for (Draw& draw : draws.first(Accepted(work.draft, draws) + 1)) {
    if (!draw.token || output.finished()) break;
    // A draw from an empty mask gives some token all the same.
    if (!work.masks.empty() && !Allows(work.masks[output.token_ids.size()], *draw.token)) {
      output.finish_reason = FinishReason::kError;
      output.error = fmt::format(
          "no token is allowed after {} new ones: allowed_token_ids, bad_words, min_tokens and the grammar "
          "together rule out all",
          sequence.new_tokens());
      break;
    }
    sequence.tokens.push_back(*draw.token);
    output.token_ids.push_back(*draw.token);
    if (params.logprobs) output.logprobs.push_back(std::move(draw.logprobs));
    output.finish_reason = stops_.ReasonToFinish(sequence, params);
  }
  const int accepted = std::min(Accepted(work.draft, draws), Count(output.token_ids));
  sequence.computed += accepted;
  stats_.generated_tokens += Count(output.token_ids);
  stats_.drafts += work.draft.empty() ? 0 : 1;
  stats_.draft_tokens += Count(work.draft);
  stats_.accepted_tokens += accepted;
  for (int i = 0; i < accepted; ++i) ++stats_.accepted_tokens_per_position[i];
}

void StepManager::PrepareNextTokens(const ScheduledChunk& work, std::span<const Logprob> mtp_draft,
                                    Output& output) {
  Sequence& sequence = *work.sequence;
  drafts_.drafter().Advance(sequence, Count(output.token_ids), mtp_draft);
  if (!sequence.masks) return;
  sequence.masks->clear();
  masks_due_[sequence.id] = now_ + kMaskWait;
  output.draft = drafts_.Suggestion(work);
}

EngineStats StepManager::stats() const {
  EngineStats stats = stats_;
  stats.preemptions = scheduler_.preemptions();
  stats.restored_tokens = scheduler_.restored_tokens();
  stats.waiting_requests = scheduler_.waiting();
  stats.running_requests = Count(sequences_) - stats.waiting_requests;
  stats.kv_cache_usage = scheduler_.cache_usage();
  return stats;
}

}  // namespace moiety
