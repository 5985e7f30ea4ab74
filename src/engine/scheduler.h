#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "engine/page_pool.h"
#include "engine/sequence.h"
#include "model/limits.h"

namespace moiety {

// The next `tokens` uncomputed positions of a sequence.
struct Work {
  Sequence* sequence = nullptr;
  int tokens = 0;
};

// Decides which replica computes which positions next, and owns the KV pages.
//
// Older sequences come first, for tokens and for pages. When pages run out, the youngest sequence loses its
// own and waits to be computed again from its tokens. One sequence always fits, so the oldest always ends.
class Scheduler {
 public:
  Scheduler(int replicas, const ModelLimits& limits);

  // The sequence must stay where it is until it is removed, and must not be in flight then.
  void Add(Sequence& sequence) { waiting_.push_back(&sequence); }
  void Remove(Sequence& sequence);

  // One step's work, by replica. It leaves sequences that are in flight alone.
  std::vector<std::vector<Work>> Schedule();

  std::int64_t preemptions() const { return preemptions_; }

 private:
  struct Replica {
    PagePool pages;
    std::vector<Sequence*> running;  // Oldest first.

    // Of the step being scheduled.
    std::vector<Work> work;
    int tokens_left = 0;
    bool short_of_pages = false;
  };

  void ContinueRunning(Replica& replica);
  // Returns false if `sequence` cannot run in this step.
  bool MakeRoom(Replica& replica, Sequence& sequence);
  void Admit();
  static void Assign(Replica& replica, Sequence& sequence);
  void Evict(Sequence& sequence);

  ModelLimits limits_;
  std::vector<Replica> replicas_;
  std::deque<Sequence*> waiting_;
  std::int64_t preemptions_ = 0;
};

}  // namespace moiety
