#include "engine/coordinator/scheduler.h"

#include <algorithm>
#include <limits>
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
bool AwaitsSnapshot(std::span<Sequence* const> running, std::span<const TokenId> tokens, int cached) {
  return std::ranges::any_of(running, [&](const Sequence* other) {
    if (other->cache.PendingSnapshot(Count(tokens)) <= cached) return false;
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
    waiting_.push_front(sequences.back());
    Evict(*sequences.back());
  }
  if (running) return evicted;
  replicas_[replica].cache = CacheManager(cache_layout_);
  transfers_.DropReplica(replica);
  return evicted;
}

void Scheduler::Remove(Sequence& sequence) {
  if (sequence.replica) return Evict(sequence);
  // From the front, where a caller that cancels all of its requests finds each at once.
  waiting_.erase(std::ranges::find(waiting_, &sequence));
}

std::vector<std::vector<ScheduledChunk>> Scheduler::Schedule() {
  const int up = std::max(1, static_cast<int>(std::ranges::count_if(replicas_, &Replica::up)));
  for (Replica& replica : replicas_) {
    const int sequences =
        std::min(limits_.max_sequences, Count(replica.running) + CeilDiv(Count(waiting_), up));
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

// A sequence is admitted only if the step has tokens to spare, so decoding sequences precede any unfinished
// prefill. A prompt's next chunk need not wait for the one before: every stage runs its steps in order.
void Scheduler::ContinueRunning(Replica& replica) {
  replica.tokens_left = limits_.max_tokens;
  replica.short_of_room = false;
  for (int i = 0; i < Count(replica.running) && !replica.step_is_full(); ++i) {
    Sequence& sequence = *replica.running[i];
    if (sequence.unplanned() == 0 || sequence.cancelled) continue;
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
    Evict(youngest);
    waiting_.push_front(&youngest);
    ++preemptions_;
    if (&youngest == &sequence) return false;
  }
  return true;
}

// Admits waiting sequences in order of arrival, so that a long prompt is not starved by short ones.
void Scheduler::Admit() {
  for (; !waiting_.empty(); waiting_.pop_front()) {
    Sequence& sequence = *waiting_.front();
    const int length = Count(sequence.tokens);
    const std::span reusable = Shareable(sequence, MostReusable(sequence));
    Replica* best = nullptr;
    CacheManager::Hit best_hit;
    int least_cost = 0;
    for (Replica& replica : replicas_) {
      if (!replica.up || replica.short_of_room || Count(replica.running) >= limits_.max_sequences) continue;
      CacheManager::Hit hit = replica.cache.Match(reusable);
      // A replica whose step is full is worth waiting for only if it has some of the prefix, and if decoding
      // alone does not keep it full.
      const bool worth_a_wait = hit.positions() > 0 && Count(replica.running) < limits_.max_tokens;
      if ((IsBusy(replica) && !worth_a_wait) || !replica.cache.CanAdmit(hit, length, limits_.max_tokens))
        continue;
      int cost = Count(replica.running) * kSequenceCost - hit.positions();
      for (const Sequence* other : replica.running) cost += replica.step_is_full() ? other->unplanned() : 0;
      if (best != nullptr && cost >= least_cost) continue;
      best = &replica;
      best_hit = std::move(hit);
      least_cost = cost;
    }
    if (best == nullptr || IsBusy(*best) || AwaitsSnapshot(best->running, reusable, best_hit.positions()) ||
        !Start(*best, sequence, std::move(best_hit)))
      return;
  }
}

bool Scheduler::Start(Replica& replica, Sequence& sequence, CacheManager::Hit hit) {
  const bool has_store = transfers_.Serves(sequence);
  if (has_store && sequence.restores_left > 0) {
    replica.cache.Extend(hit, MostReusable(sequence) / kPageTokens,
                         [&](int page, int group) { return transfers_.Has(sequence, page, group); });
    if (!replica.cache.CanAdmit(hit, Count(sequence.tokens), limits_.max_tokens)) return false;
  }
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
      Evict(*sequence);
      waiting_.push_front(sequence);
    }
  }
}

bool Scheduler::IsBusy(const Replica& replica) const {
  return replica.step_is_full() || transfers_.IsRestoring(static_cast<int>(&replica - replicas_.data()));
}

// A position whose logits are wanted has to be computed.
int Scheduler::MostReusable(const Sequence& sequence) {
  return sequence.reports_positions() ? sequence.furthest : Count(sequence.tokens) - 1;
}

int Scheduler::ChunkLength(const Replica& replica, const Sequence& sequence) {
  const int unplanned = sequence.unplanned();
  const int room = std::max(0, replica.tokens_left - sequence.cache.Replayed(sequence.planned));
  return std::min({unplanned, room, sequence.params ? unplanned : kMaxLogitRows});
}

void Scheduler::Assign(Replica& replica, Sequence& sequence) {
  const Range positions{sequence.planned, ChunkLength(replica, sequence)};
  const int replayed = sequence.cache.Replayed(sequence.planned);
  ChunkCache cache = replica.cache.Reserve(sequence.cache, Count(sequence.tokens), positions);
  // A replay that does not fit ends the step. Older sequences then have no drafts, and no replays in the
  // next.
  if (positions.count == 0 && replayed > 0) replica.tokens_left = 0;
  if (positions.count == 0) return;
  if (!sequence.params) replica.tokens_left = std::min(replica.tokens_left, kMaxLogitRows);
  replica.work.push_back({&sequence, positions, std::move(cache)});
  sequence.planned += positions.count;
  replica.tokens_left -= replayed + positions.count;
  --replica.sequences_left;
}

std::vector<int> Scheduler::SpareTokens() const {
  std::vector<int> spare;
  for (const Replica& replica : replicas_) {
    // A draft's replay must fit beside a token of every sequence, also of those that this step lacks.
    const int most = limits_.max_tokens - (cache_layout_.has_state() ? Count(replica.running) : 0);
    spare.push_back(std::clamp(most, 0, replica.tokens_left));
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
  replica.tokens_left -= Count(draft);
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
