#include "engine/coordinator/scheduler.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <set>
#include <utility>

namespace moiety {
namespace {

// Keeps a step's logits within what one message can carry.
constexpr int kMaxLogitRows = 512;

// The cost of each running sequence in the choice of a replica, in prompt tokens to recompute. Without it, a
// common system prompt would attract every request to one replica.
constexpr int kSequenceCost = 128;

// Returns whether a step in flight will leave a snapshot from which `tokens` can resume beyond `cached`.
// Without one, the pages that are cached so far are of no use, so it is worth the wait.
bool AwaitsSnapshot(std::span<Sequence* const> running, std::span<const TokenId> tokens,
                    const CacheScope& scope, int cached) {
  return std::ranges::any_of(running, [&](const Sequence* other) {
    if (other->scope != scope || other->cache.PendingSnapshot(Count(tokens)) <= cached) return false;
    const auto common = std::ranges::mismatch(tokens, other->tokens).in1 - tokens.begin();
    return other->cache.PendingSnapshot(static_cast<int>(common)) > cached;
  });
}

}  // namespace

int Scheduler::SetRunning(int replica, bool running) {
  while (Count(replicas_) <= replica) replicas_.push_back({.cache = CacheManager(cache_layout_)});
  replicas_[replica].up = running;
  int evicted = 0;
  for (std::vector<Sequence*>& sequences = replicas_[replica].running; !running && !sequences.empty();
       ++evicted) {
    Requeue(*sequences.back());
  }
  if (running) return evicted;
  replicas_[replica].cache = CacheManager(cache_layout_);
  transfers_.DropReplica(replica);
  return evicted;
}

void Scheduler::Remove(Sequence& sequence) {
  waiting_.Remove(sequence);
  if (sequence.replica) Evict(sequence);
}

std::vector<std::vector<ScheduledChunk>> Scheduler::Schedule() {
  YieldPlace();
  SetBudgets();
  const int up = std::max(1, static_cast<int>(std::ranges::count_if(replicas_, &Replica::up)));
  for (Replica& replica : replicas_) {
    const int sequences =
        std::min(limits_.max_sequences, Count(replica.running) + CeilDiv(waiting_.size(), up));
    replica.sequences_left = !replica.up    ? 0
                             : stages_ == 1 ? limits_.max_sequences
                                            : CeilDiv(sequences, stages_);
    ContinueRunning(replica);
  }
  Admit();
  std::vector<std::vector<ScheduledChunk>> work;
  work.reserve(replicas_.size());
  for (Replica& replica : replicas_) work.push_back(std::exchange(replica.work, {}));
  return work;
}

void Scheduler::YieldPlace() {
  const Sequence* next = waiting_.Next();
  if (next == nullptr || std::ranges::any_of(replicas_, [&](const Replica& each) { return HasPlace(each); }))
    return;
  // With only one more than the next's submission, the two would swap places for ever.
  int most_running = waiting_.Running(*next) + 2;
  Sequence* youngest = nullptr;
  for (const Replica& replica : replicas_) {
    for (Sequence* sequence : replica.running) {
      if (sequence->in_flight() || waiting_.Running(*sequence) < most_running) continue;
      most_running = waiting_.Running(*sequence);
      youngest = sequence;
    }
  }
  if (youngest == nullptr) return;
  Requeue(*youngest);
  ++preemptions_;
}

// Replicas step together, so a prompt on one holds up the streams on all. Within one submission nobody waits
// for a single stream, and whole chunks are the quickest.
void Scheduler::SetBudgets() {
  std::vector<StepBudget::Demand> demands(replicas_.size());
  std::set<RequestId> submissions;
  bool has_stream = false;
  std::optional<int> furthest_prefill;
  const Sequence* next = waiting_.Next();
  for (int i = 0; i < Count(replicas_); ++i) {
    const auto add_prefill = [&](int position, int unplanned) {
      if (unplanned <= limits_.max_tokens) demands[i].short_prompt_tokens += unplanned;
      furthest_prefill = std::max(furthest_prefill.value_or(0), position);
    };
    for (const Sequence* sequence : replicas_[i].running) {
      if (submissions.size() < 2) submissions.insert(sequence->submission);
      has_stream |= sequence->uncomputed() == 1;
      if (sequence->unplanned() == 1)
        demands[i].decode_tokens += 1 + sequence->cache.Replayed(sequence->planned);
      if (sequence->unplanned() > 1) add_prefill(sequence->planned, sequence->unplanned());
    }
    if (next == nullptr || !HasPlace(replicas_[i])) continue;
    const CacheManager::Hit hit = Match(replicas_[i], *next);
    if (!replicas_[i].cache.CanAdmit(hit, Count(next->tokens), limits_.max_tokens)) continue;
    add_prefill(hit.positions(), Count(next->tokens) - hit.positions());
    submissions.insert(next->submission);
  }
  const int most_prefill = has_stream && furthest_prefill && submissions.size() > 1
                               ? chunks_.Tokens(*furthest_prefill)
                               : limits_.max_tokens;
  for (int i = 0; i < Count(replicas_); ++i)
    replicas_[i].budget = {limits_.max_tokens, most_prefill, demands[i]};
}

void Scheduler::RecordTime(std::span<const std::vector<ScheduledChunk>> work, Seconds time) {
  int furthest = 0;
  int most_tokens = 0;
  for (const std::vector<ScheduledChunk>& chunks : work) {
    int tokens = 0;
    for (const ScheduledChunk& chunk : chunks) {
      if (chunk.positions.count == 1) continue;
      furthest = std::max(furthest, chunk.positions.first);
      tokens += chunk.positions.count;
    }
    most_tokens = std::max(most_tokens, tokens);
  }
  if (most_tokens > 0) chunks_.Record(furthest, most_tokens, time);
}

// A prompt's next chunk need not wait for the one before: every stage runs its steps in order.
void Scheduler::ContinueRunning(Replica& replica) {
  replica.short_of_room = false;
  for (int i = 0; i < Count(replica.running) && !replica.step_is_full(); ++i) {
    Sequence& sequence = *replica.running[i];
    if (sequence.unplanned() == 0 || sequence.cancelled || replica.step_is_full(sequence.unplanned()))
      continue;
    if (!MakeRoom(replica, sequence)) return;
    Assign(replica, sequence);
  }
}

bool Scheduler::MakeRoom(Replica& replica, Sequence& sequence) {
  const int end = sequence.planned + ChunkLength(replica, sequence);
  while (!replica.cache.CanReserve(sequence.cache, Count(sequence.tokens), end)) {
    replica.short_of_room = true;
    Sequence& youngest = *replica.running.back();
    if (youngest.in_flight()) return false;  // Its room can be taken once its step commits.
    Requeue(youngest);
    ++preemptions_;
    if (&youngest == &sequence) return false;
  }
  return true;
}

// No sequence is admitted out of turn, so that a long prompt is not starved by short ones.
void Scheduler::Admit() {
  while (Sequence* sequence = waiting_.Next()) {
    const int length = Count(sequence->tokens);
    Replica* best = nullptr;
    CacheManager::Hit best_hit;
    int least_cost = 0;
    for (Replica& replica : replicas_) {
      if (!HasPlace(replica) || replica.short_of_room) continue;
      CacheManager::Hit hit = Match(replica, *sequence);
      const int unplanned = length - hit.positions();
      // A replica whose step is full is worth waiting for only if it has some of the prefix, and if decoding
      // alone does not keep it full.
      const bool worth_a_wait = hit.positions() > 0 && Count(replica.running) < limits_.max_tokens;
      if ((IsBusy(replica, unplanned) && !worth_a_wait) ||
          !replica.cache.CanAdmit(hit, length, limits_.max_tokens))
        continue;
      int cost = Count(replica.running) * kSequenceCost - hit.positions();
      for (const Sequence* other : replica.running)
        cost += replica.step_is_full(unplanned) ? other->unplanned() : 0;
      if (best != nullptr && cost >= least_cost) continue;
      best = &replica;
      best_hit = std::move(hit);
      least_cost = cost;
    }
    if (best == nullptr || IsBusy(*best, length - best_hit.positions()) ||
        AwaitsSnapshot(best->running, Shareable(*sequence, MostReusable(*sequence)), sequence->scope,
                       best_hit.positions()) ||
        !Start(*best, *sequence, std::move(best_hit)))
      return;
  }
}

CacheManager::Hit Scheduler::Match(const Replica& replica, const Sequence& sequence) const {
  return replica.cache.Match(Shareable(sequence, MostReusable(sequence)), sequence.scope);
}

bool Scheduler::Start(Replica& replica, Sequence& sequence, CacheManager::Hit hit) {
  const bool has_store = transfers_.Serves(sequence);
  if (has_store && sequence.restores_left > 0) {
    replica.cache.Extend(hit, MostReusable(sequence) / kPageTokens,
                         [&](int page, int group) { return transfers_.Has(sequence, page, group); });
    if (!replica.cache.CanAdmit(hit, Count(sequence.tokens), limits_.max_tokens)) return false;
  }
  waiting_.Start(sequence);
  sequence.replica = static_cast<int>(&replica - replicas_.data());
  sequence.computed = sequence.planned = hit.positions();
  // The store keeps generated positions even where the prefix cache cannot.
  std::vector<CacheManager::Unfilled> unfilled =
      replica.cache.Admit(sequence.cache, hit, sequence.prompt_len,
                          has_store ? std::numeric_limits<int>::max() : MostShareable(sequence));
  replica.running.push_back(&sequence);
  sequence.is_restoring = !unfilled.empty();
  if (sequence.is_restoring) transfers_.Restore(sequence, std::move(unfilled));
  Assign(replica, sequence);
  return true;
}

void Scheduler::AdvanceTransfers() {
  transfers_.SaveMore([&](int replica) -> const CacheManager& { return replicas_[replica].cache; });
  for (const auto& [sequence, is_whole] : transfers_.RestoreMore()) {
    sequence->is_restoring = false;
    if (is_whole) {
      restored_tokens_ += sequence->computed - sequence->cache.shared_pages * kPageTokens;
      replicas_[sequence->replica.value()].cache.Commit(sequence->cache, sequence->computed,
                                                        Shareable(*sequence, sequence->computed));
    } else {
      --sequence->restores_left;
      Requeue(*sequence);
    }
  }
}

bool Scheduler::IsBusy(const Replica& replica, int unplanned) const {
  return replica.step_is_full(unplanned) ||
         transfers_.IsRestoring(static_cast<int>(&replica - replicas_.data()));
}

// A position whose logits are wanted has to be computed.
int Scheduler::MostReusable(const Sequence& sequence) {
  return sequence.reports_positions() ? sequence.furthest : Count(sequence.tokens) - 1;
}

int Scheduler::ChunkLength(const Replica& replica, const Sequence& sequence) {
  const int unplanned = sequence.unplanned();
  const int room = std::max(0, replica.budget.RoomFor(unplanned) - sequence.cache.Replayed(sequence.planned));
  return std::min({unplanned, room, sequence.params ? unplanned : kMaxLogitRows});
}

void Scheduler::Assign(Replica& replica, Sequence& sequence) {
  const Range positions{sequence.planned, ChunkLength(replica, sequence)};
  const int replayed = sequence.cache.Replayed(sequence.planned);
  ChunkCache cache = replica.cache.Reserve(sequence.cache, Count(sequence.tokens), positions);
  // A replay that does not fit ends the step. Older sequences then have no drafts, and no replays in the
  // next.
  if (positions.count == 0 && replayed > 0) replica.budget.Limit(0);
  if (positions.count == 0) return;
  if (!sequence.params) replica.budget.Limit(kMaxLogitRows);
  replica.work.push_back({&sequence, positions, std::move(cache)});
  replica.budget.Take(sequence.unplanned(), replayed + positions.count);
  sequence.planned += positions.count;
  // A prompt that goes on is in every step of a pipeline, and must not take the others' turns.
  if (sequence.unplanned() == 0) --replica.sequences_left;
}

std::vector<int> Scheduler::SpareTokens() const {
  std::vector<int> spare;
  for (const Replica& replica : replicas_) {
    // A draft's replay must fit beside a token of every sequence, also of those that this step lacks.
    const int most = limits_.max_tokens - (cache_layout_.has_state() ? Count(replica.running) : 0);
    spare.push_back(std::clamp(most, 0, replica.budget.tokens()));
  }
  return spare;
}

bool Scheduler::AddDraft(ScheduledChunk& chunk, std::span<const TokenId> draft, int mtp_drafts) {
  Sequence& sequence = *chunk.sequence;
  Replica& replica = replicas_[sequence.replica.value()];
  // The head's first token comes from the chunk's own positions.
  const int lookahead = std::max(0, mtp_drafts - 1);
  if (!replica.cache.ReserveDraft(sequence.cache, chunk.positions.end(), Count(draft), lookahead,
                                  chunk.cache))
    return false;
  chunk.draft.assign(draft.begin(), draft.end());
  chunk.mtp_drafts = mtp_drafts;
  replica.budget.Take(/*unplanned=*/1, Count(draft));
  return true;
}

int Scheduler::MostShareable(const Sequence& sequence) const {
  if (prefix_caching_ == PrefixCaching::kNothing || !sequence.embeddings.empty()) return 0;
  return prefix_caching_ == PrefixCaching::kPrompts ? sequence.prompt_len : std::numeric_limits<int>::max();
}

std::span<const TokenId> Scheduler::Shareable(const Sequence& sequence, int positions) const {
  return std::span(sequence.tokens).first(std::min(positions, MostShareable(sequence)));
}

void Scheduler::OnCommit(const ScheduledChunk& chunk) {
  Sequence& sequence = *chunk.sequence;
  CacheManager& cache = replicas_[sequence.replica.value()].cache;
  if (!chunk.draft.empty() || chunk.mtp_drafts > 1) {
    sequence.planned = sequence.computed;
    cache.FreeBeyond(sequence.cache, sequence.computed);
  }
  transfers_.Save(sequence, cache);
  cache.Commit(sequence.cache, sequence.computed, Shareable(sequence, sequence.computed));
}

void Scheduler::OnAbandon(Sequence& sequence) {
  sequence.planned = sequence.computed;
  replicas_[sequence.replica.value()].cache.Abort(sequence.cache);
}

double Scheduler::cache_usage() const {
  double used = 0;
  double blocks = 0;
  for (const Replica& replica : replicas_) {
    used += replica.cache.used_blocks();
    blocks += replica.up ? cache_layout_.blocks : 0;
  }
  return used / std::max(blocks, 1.0);
}

void Scheduler::Requeue(Sequence& sequence) {
  Evict(sequence);
  waiting_.Requeue(sequence);
}

void Scheduler::Evict(Sequence& sequence) {
  Replica& replica = replicas_[sequence.replica.value()];
  std::erase(replica.running, &sequence);
  replica.cache.Release(sequence.cache);
  transfers_.Forget(sequence);
  sequence.is_restoring = false;
  sequence.replica.reset();
  sequence.computed = sequence.planned = 0;
}

}  // namespace moiety
