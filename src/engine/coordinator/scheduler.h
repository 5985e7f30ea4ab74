#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "base/split.h"
#include "engine/coordinator/page_pool.h"
#include "engine/coordinator/sequence.h"
#include "model/limits.h"

namespace moiety {

// Positions of a sequence.
struct Work {
  Sequence* sequence = nullptr;
  Range positions;
};

// Decides which replica computes which positions next, and owns the KV pages.
//
// Older sequences come first, for tokens and for pages. When pages run out, the youngest sequence loses its
// own and waits to be computed again from its tokens. One sequence always fits, so the oldest always ends.
class Scheduler {
 public:
  // A replica's sequences are shared out over `stages` steps, so that each stage of a pipeline has one.
  Scheduler(const ModelLimits& limits, int stages) : limits_(limits), stages_(stages) {}

  // A replica that stops has lost its cache: its sequences, none of them in flight, wait for another.
  // Returns how many they are.
  int SetRunning(int replica, bool running);

  // The sequence must stay where it is until it is removed, and must not be in flight then.
  void Add(Sequence& sequence) { waiting_.push_back(&sequence); }
  void Remove(Sequence& sequence);

  // One step's work, by replica. It moves the sequences' `planned` on.
  std::vector<std::vector<Work>> Schedule();

  std::int64_t preemptions() const { return preemptions_; }

 private:
  struct Replica {
    PagePool pages;
    bool up = false;
    std::vector<Sequence*> running;  // Oldest first.

    // Of the step being scheduled.
    std::vector<Work> work;
    int tokens_left = 0;
    int sequences_left = 0;
    bool short_of_pages = false;
  };

  void ContinueRunning(Replica& replica);
  // Returns false if `sequence` cannot run in this step.
  bool MakeRoom(Replica& replica, Sequence& sequence);
  void Admit();
  static void Assign(Replica& replica, Sequence& sequence);
  void Evict(Sequence& sequence);

  ModelLimits limits_;
  int stages_;
  std::vector<Replica> replicas_;
  std::deque<Sequence*> waiting_;
  std::int64_t preemptions_ = 0;
};

}  // namespace moiety
