#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "base/split.h"
#include "engine/coordinator/page_pool.h"
#include "engine/coordinator/sequence.h"
#include "model/limits.h"

namespace moiety {

// Positions of a sequence.
struct ScheduledChunk {
  Sequence* sequence = nullptr;
  Range positions;
};

// The positions that the prefix cache takes. Where generated ones are rounded in another way than a prompt's,
// they cannot stand in for each other.
enum class PrefixCaching { kNothing, kPrompts, kEverything };

// Decides which replica computes which positions next, and owns the KV pages.
//
// Older sequences come first, for tokens and for pages. When pages run out, the youngest sequence loses its
// own and waits to be computed again from its tokens. One sequence always fits, so the oldest always ends.
// A new sequence goes where it is cheapest to start, which is mostly where its prefix is cached.
class Scheduler {
 public:
  // A replica's sequences are shared out over `stages` steps, so that each stage of a pipeline has one.
  Scheduler(const ModelLimits& limits, int stages, PrefixCaching prefix_caching)
      : limits_(limits), stages_(stages), prefix_caching_(prefix_caching) {}

  // A replica that stops has lost its cache: its sequences, none of them in flight, wait for another.
  // Returns how many they are.
  int SetRunning(int replica, bool running);

  // The sequence must stay where it is until it is removed, and must not be in flight then.
  void Add(Sequence& sequence) { waiting_.push_back(&sequence); }
  void Remove(Sequence& sequence);

  // One step's work, by replica. It moves the sequences' `planned` on.
  std::vector<std::vector<ScheduledChunk>> Schedule();

  // The sequence's `computed` has moved on.
  void OnCommit(Sequence& sequence);

  std::int64_t preemptions() const { return preemptions_; }
  int waiting() const { return Count(waiting_); }
  double page_usage() const;

 private:
  struct Replica {
    PagePool pages;
    bool up = false;
    std::vector<Sequence*> running;  // Oldest first.

    // Of the step being scheduled.
    std::vector<ScheduledChunk> work;
    int tokens_left = 0;
    int sequences_left = 0;
    bool short_of_pages = false;

    bool step_is_full() const { return tokens_left == 0 || sequences_left == 0; }
  };

  void ContinueRunning(Replica& replica);
  // Returns false if `sequence` cannot run in this step.
  bool MakeRoom(Replica& replica, Sequence& sequence);
  void Admit();
  // Of its first `positions`, the tokens by which the prefix cache may know them.
  std::span<const TokenId> Shareable(const Sequence& sequence, int positions) const;
  static void Assign(Replica& replica, Sequence& sequence);
  void Evict(Sequence& sequence);

  ModelLimits limits_;
  int stages_;
  PrefixCaching prefix_caching_;
  std::vector<Replica> replicas_;
  std::deque<Sequence*> waiting_;
  std::int64_t preemptions_ = 0;
};

}  // namespace moiety
