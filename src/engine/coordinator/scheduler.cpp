#include "engine/coordinator/scheduler.h"

#include <algorithm>
#include <utility>

namespace moiety {
namespace {

// Keeps a step's logits within what one message can carry.
constexpr int kMaxLogitRows = 512;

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
  return evicted;
}

void Scheduler::Remove(Sequence& sequence) {
  if (sequence.replica) return Evict(sequence);
  // From the front, where a caller that cancels all of its requests finds each at once.
  waiting_.erase(std::ranges::find(waiting_, &sequence));
}

std::vector<std::vector<Work>> Scheduler::Schedule() {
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
  std::vector<std::vector<Work>> work;
  work.reserve(replicas_.size());
  for (Replica& replica : replicas_) work.push_back(std::exchange(replica.work, {}));
  return work;
}

// A sequence is admitted only with tokens to spare, so those that decode precede any unfinished prompt. A
// prompt's next chunk need not wait for the one before: every stage runs its steps in order.
void Scheduler::ContinueRunning(Replica& replica) {
  replica.tokens_left = limits_.max_tokens;
  replica.short_of_pages = false;
  for (int i = 0; i < Count(replica.running) && replica.tokens_left > 0 && replica.sequences_left > 0; ++i) {
    Sequence& sequence = *replica.running[i];
    if (sequence.unplanned() == 0 || sequence.cancelled) continue;
    if (!MakeRoom(replica, sequence)) return;
    Assign(replica, sequence);
  }
}

bool Scheduler::MakeRoom(Replica& replica, Sequence& sequence) {
  while (!replica.pages.CanCover(sequence.pages, Count(sequence.tokens))) {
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

// In order of arrival, so that a long prompt is not starved by short ones.
void Scheduler::Admit() {
  for (; !waiting_.empty(); waiting_.pop_front()) {
    Sequence& sequence = *waiting_.front();
    Replica* emptiest = nullptr;
    for (Replica& replica : replicas_) {
      const bool has_room = !replica.short_of_pages && replica.tokens_left > 0 &&
                            replica.sequences_left > 0 && Count(replica.running) < limits_.max_sequences &&
                            replica.pages.CanCover(sequence.pages, Count(sequence.tokens));
      if (has_room && (emptiest == nullptr || replica.running.size() < emptiest->running.size()))
        emptiest = &replica;
    }
    if (emptiest == nullptr) return;
    sequence.replica = static_cast<int>(emptiest - replicas_.data());
    emptiest->running.push_back(&sequence);
    Assign(*emptiest, sequence);
  }
}

// A prompt gets all of its pages at once: it could not finish without them.
void Scheduler::Assign(Replica& replica, Sequence& sequence) {
  replica.pages.Cover(sequence.pages, Count(sequence.tokens));
  if (!sequence.params) replica.tokens_left = std::min(replica.tokens_left, kMaxLogitRows);
  const int tokens = std::min(sequence.unplanned(), replica.tokens_left);
  replica.work.push_back({&sequence, {sequence.planned, tokens}});
  sequence.planned += tokens;
  replica.tokens_left -= tokens;
  --replica.sequences_left;
}

void Scheduler::Evict(Sequence& sequence) {
  Replica& replica = replicas_[sequence.replica.value()];
  std::erase(replica.running, &sequence);
  replica.pages.Free(sequence.pages);
  sequence.replica.reset();
  sequence.computed = sequence.planned = 0;
}

}  // namespace moiety
