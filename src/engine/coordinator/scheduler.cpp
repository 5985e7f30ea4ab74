#include "engine/coordinator/scheduler.h"

#include <algorithm>
#include <utility>

namespace moiety {
namespace {

// Keeps a step's logits within what one message can carry.
constexpr int kMaxLogitRows = 512;

// The cost of each running sequence in the choice of a replica, in prompt tokens to recompute. Without it, a
// common system prompt would attract every request to one replica.
constexpr int kSequenceCost = 128;

}  // namespace

int Scheduler::SetRunning(int replica, bool running) {
  while (Count(replicas_) <= replica) replicas_.push_back({.pages = PagePool(limits_.pages)});
  replicas_[replica].up = running;
  int evicted = 0;
  for (std::vector<Sequence*>& sequences = replicas_[replica].running; !running && !sequences.empty();
       ++evicted) {
    waiting_.push_front(sequences.back());
    Evict(*sequences.back());
  }
  if (!running) replicas_[replica].pages = PagePool(limits_.pages);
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
  replica.short_of_pages = false;
  for (int i = 0; i < Count(replica.running) && !replica.step_is_full(); ++i) {
    Sequence& sequence = *replica.running[i];
    if (sequence.unplanned() == 0 || sequence.cancelled) continue;
    if (!MakeRoom(replica, sequence)) return;
    Assign(replica, sequence);
  }
}

bool Scheduler::MakeRoom(Replica& replica, Sequence& sequence) {
  while (!replica.pages.CanCover(sequence.table.pages, Count(sequence.tokens))) {
    replica.short_of_pages = true;
    Sequence& youngest = *replica.running.back();
    if (youngest.in_flight()) return false;  // Its pages can be taken once its step commits.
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
    // A position whose logits are wanted has to be computed.
    const std::span reusable =
        Shareable(sequence, sequence.reports_positions() ? sequence.furthest : length - 1);
    Replica* best = nullptr;
    std::vector<std::int32_t> best_prefix;
    int least_cost = 0;
    for (Replica& replica : replicas_) {
      if (!replica.up || replica.short_of_pages || Count(replica.running) >= limits_.max_sequences) continue;
      std::vector<std::int32_t> prefix = replica.pages.Find(reusable);
      // A replica whose step is full is worth waiting for only if it has some of the prefix, and if decoding
      // alone does not keep it full.
      const bool worth_a_wait = !prefix.empty() && Count(replica.running) < limits_.max_tokens;
      if ((replica.step_is_full() && !worth_a_wait) || !replica.pages.CanCover(prefix, length)) continue;
      int cost = Count(replica.running) * kSequenceCost - Count(prefix) * kPageTokens;
      for (const Sequence* other : replica.running) cost += replica.step_is_full() ? other->unplanned() : 0;
      if (best != nullptr && cost >= least_cost) continue;
      best = &replica;
      best_prefix = std::move(prefix);
      least_cost = cost;
    }
    if (best == nullptr || best->step_is_full()) return;
    sequence.replica = static_cast<int>(best - replicas_.data());
    sequence.computed = sequence.planned = Count(best_prefix) * kPageTokens;
    best->pages.Adopt(sequence.table, std::move(best_prefix));
    best->running.push_back(&sequence);
    Assign(*best, sequence);
  }
}

// A prompt gets all of its pages at once: it could not finish without them.
void Scheduler::Assign(Replica& replica, Sequence& sequence) {
  replica.pages.Cover(sequence.table, Count(sequence.tokens));
  if (sequence.unplanned() == 0) return;
  if (!sequence.params) replica.tokens_left = std::min(replica.tokens_left, kMaxLogitRows);
  const int tokens = std::min(sequence.unplanned(), replica.tokens_left);
  replica.work.push_back({&sequence, {sequence.planned, tokens}});
  sequence.planned += tokens;
  replica.tokens_left -= tokens;
  --replica.sequences_left;
}

std::span<const TokenId> Scheduler::Shareable(const Sequence& sequence, int positions) const {
  if (prefix_caching_ == PrefixCaching::kNothing || !sequence.embeddings.empty()) return {};
  return std::span(sequence.tokens)
      .first(prefix_caching_ == PrefixCaching::kPrompts ? std::min(positions, sequence.prompt_len)
                                                        : positions);
}

void Scheduler::OnCommit(Sequence& sequence) {
  replicas_[sequence.replica.value()].pages.Share(sequence.table, Shareable(sequence, sequence.computed));
}

double Scheduler::page_usage() const {
  double used = 0;
  double pages = 0;
  for (const Replica& replica : replicas_) {
    used += replica.pages.used();
    pages += replica.up ? limits_.pages : 0;
  }
  return used / std::max(pages, 1.0);
}

void Scheduler::Evict(Sequence& sequence) {
  Replica& replica = replicas_[sequence.replica.value()];
  std::erase(replica.running, &sequence);
  replica.pages.Release(sequence.table);
  sequence.replica.reset();
  sequence.computed = sequence.planned = 0;
}

}  // namespace moiety
