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

// The positions of one sequence that a step computes.
struct ScheduledChunk {
  Sequence* sequence = nullptr;
  Range positions;
};

// The kinds of position that the prefix cache takes. kPrompts is for models whose prefill and decode forms
// round differently, so that a generated position cannot stand in for a prompt's.
enum class PrefixCaching { kNothing, kPrompts, kEverything };

// The continuous-batching scheduler. It decides which replica computes which positions next, and owns the KV
// pages.
//
// Older sequences come first, for tokens and for pages. When pages run out, the youngest sequence is
// preempted: it loses its pages and waits to be recomputed from its tokens. One sequence always fits, so the
// oldest always ends. A new sequence goes where it is cheapest to start, which is mostly where its prefix is
// cached.
class Scheduler {
 public:
  // A replica's sequences are spread over `stages` steps, so that every pipeline stage has a step to run.
  Scheduler(const ModelLimits& limits, int stages, PrefixCaching prefix_caching)
      : limits_(limits), stages_(stages), prefix_caching_(prefix_caching) {}

  // Starts or stops a replica. One that stops loses its KV cache, and its sequences, none of which may be in
  // flight, wait for another. Returns the number of those sequences.
  int SetRunning(int replica, bool running);

  // Queues a sequence. It must keep its address until Remove, and must not be in flight then.
  void Add(Sequence& sequence) { waiting_.push_back(&sequence); }
  void Remove(Sequence& sequence);

  // Returns one step's work, by replica, and advances the sequences' `planned`.
  std::vector<std::vector<ScheduledChunk>> Schedule();

  // Enters a sequence's newly committed pages into the prefix cache. Call after `computed` has advanced.
  void OnCommit(Sequence& sequence);

  std::int64_t preemptions() const { return preemptions_; }
  int waiting() const { return Count(waiting_); }
  double page_usage() const;

 private:
  // One replica's KV pages and running sequences.
  struct Replica {
    PagePool pages;
    bool up = false;
    std::vector<Sequence*> running;  // Oldest first.

    // The state of the step being scheduled.
    std::vector<ScheduledChunk> work;
    int tokens_left = 0;
    int sequences_left = 0;
    bool short_of_pages = false;

    bool step_is_full() const { return tokens_left == 0 || sequences_left == 0; }
  };

  void ContinueRunning(Replica& replica);
  // Preempts the youngest sequences until `sequence` has room. Returns false if it cannot run in this step.
  bool MakeRoom(Replica& replica, Sequence& sequence);
  void Admit();
  // Returns the tokens, among a sequence's first `positions`, that the prefix cache may hold.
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
