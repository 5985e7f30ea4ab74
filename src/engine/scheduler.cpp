#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

namespace moiety {

Scheduler::Scheduler(int replicas, const ModelLimits& limits)
    : limits_(limits), replicas_(replicas, Replica{.pages = PagePool(limits.pages)}) {}

void Scheduler::Remove(Sequence& sequence) {
  if (sequence.replica) {
    Evict(sequence);
  } else {
    std::erase(waiting_, &sequence);
  }
}

std::vector<std::vector<Work>> Scheduler::Schedule() {
  for (Replica& replica : replicas_) ContinueRunning(replica);
  Admit();
  std::vector<std::vector<Work>> work;
  work.reserve(replicas_.size());
  for (Replica& replica : replicas_) work.push_back(std::exchange(replica.work, {}));
  return work;
}

// A sequence is admitted only with tokens to spare, so those that decode precede any unfinished prompt.
void Scheduler::ContinueRunning(Replica& replica) {
  replica.tokens_left = limits_.max_tokens;
  replica.short_of_pages = false;
  for (int i = 0; i < Count(replica.running) && replica.tokens_left > 0; ++i) {
    Sequence& sequence = *replica.running[i];
    if (sequence.in_flight) continue;
    if (!MakeRoom(replica, sequence)) return;
    Assign(replica, sequence);
  }
}

bool Scheduler::MakeRoom(Replica& replica, Sequence& sequence) {
  while (!replica.pages.CanCover(sequence.pages, Count(sequence.tokens))) {
    replica.short_of_pages = true;
    Sequence& youngest = *replica.running.back();
    if (youngest.in_flight) return false;  // Its pages can be taken once its step commits.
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
                            Count(replica.running) < limits_.max_sequences &&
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
  const int tokens = std::min(sequence.uncomputed(), replica.tokens_left);
  replica.tokens_left -= tokens;
  replica.work.push_back({&sequence, tokens});
}

void Scheduler::Evict(Sequence& sequence) {
  Replica& replica = replicas_[sequence.replica.value()];
  std::erase(replica.running, &sequence);
  replica.pages.Free(sequence.pages);
  sequence.replica.reset();
  sequence.computed = 0;
}

}  // namespace moiety
