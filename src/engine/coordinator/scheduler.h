#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/split.h"
#include "engine/coordinator/admission_queue.h"
#include "engine/coordinator/cache_manager.h"
#include "engine/coordinator/chunk_policy.h"
#include "engine/coordinator/kv_transfers.h"
#include "engine/coordinator/sequence.h"
#include "engine/coordinator/step_budget.h"
#include "model/limits.h"

namespace moiety {

// The positions of one sequence that a step computes.
struct ScheduledChunk {
  Sequence* sequence = nullptr;
  Range positions;
  ChunkCache cache;
  std::vector<TokenId> draft;    // Tokens that follow `positions`, and are kept as far as they are drawn.
  int mtp_drafts = 0;            // As in SampleRequest.
  std::vector<TokenMask> masks;  // As SampleRequest::allowed.

  // Whether the chunk ends with the sequence, and samples. Valid until the chunk commits.
  bool samples() const { return sequence->params && positions.end() == Count(sequence->tokens); }
};

// The kinds of position that the prefix cache takes. kPrompts is for models whose prefill and decode forms
// round differently, so that a generated position cannot stand in for a prompt's.
enum class PrefixCaching { kNothing, kPrompts, kEverything };

// The continuous-batching scheduler. It decides which replica computes which positions next, and owns the
// replicas' caches.
//
// Older sequences come first, for room and within the StepBudget for tokens. When the cache is full, the
// youngest sequence is preempted: it loses its place there and waits to be recomputed from its tokens. One
// sequence always fits, so the oldest always ends. A new sequence goes where it is cheapest to start, which
// is mostly where its prefix is cached. If a KvStore has more of its prefix, it takes the room for that, and
// runs once it is filled.
class Scheduler {
 public:
  // A replica's sequences are spread over `stages` steps, so that every pipeline stage has a step to run.
  Scheduler(const ModelLimits& limits, const CacheLayout& cache, int stages, PrefixCaching prefix_caching,
            KvTransferConfig transfers, ChunkPolicy::Config chunks)
      : limits_(limits),
        cache_layout_(cache),
        stages_(stages),
        prefix_caching_(prefix_caching),
        transfers_(std::move(transfers), cache, prefix_caching == PrefixCaching::kPrompts),
        chunks_(chunks) {}

  // Starts or stops a replica. One that stops loses its KV cache, and its sequences, none of which may be in
  // flight, wait for another. Returns the number of those sequences.
  int SetRunning(int replica, bool running);

  // Queues a sequence. It must keep its address until Remove, and must not be in flight then.
  void Add(Sequence& sequence) { waiting_.Add(sequence); }
  void Remove(Sequence& sequence);

  // Returns one step's work, by replica, and advances the sequences' `planned`.
  std::vector<std::vector<ScheduledChunk>> Schedule();

  // Returns, by replica, how many more tokens the step that was scheduled last can take.
  std::vector<int> SpareTokens() const;
  // Gives a chunk of that step a draft, and has the MTP head propose `mtp_drafts` tokens. Drafts take only
  // what is left over, so this returns false and does nothing if the cache is short of room.
  bool AddDraft(ScheduledChunk& chunk, std::span<const TokenId> draft, int mtp_drafts);

  // Commits a chunk's positions in the cache. Call after its sequence's `computed` has advanced.
  void OnCommit(const ScheduledChunk& chunk);
  void RecordTime(std::span<const std::vector<ScheduledChunk>> work, Seconds time);
  // Takes back a sequence's planned positions, whose steps are abandoned.
  void OnAbandon(Sequence& sequence);

  KvTransfers& transfers() { return transfers_; }
  const KvTransfers& transfers() const { return transfers_; }
  // Goes on with the saves and restores. A sequence whose restore has ended runs, or is queued again if that
  // failed.
  void AdvanceTransfers();

  std::int64_t restored_tokens() const { return restored_tokens_; }
  std::int64_t preemptions() const { return preemptions_; }
  int waiting() const { return waiting_.size(); }
  double cache_usage() const;

 private:
  // One replica's cache and running sequences.
  struct Replica {
    CacheManager cache;
    bool up = false;
    std::vector<Sequence*> running;  // Oldest first.

    // The state of the step being scheduled.
    std::vector<ScheduledChunk> work;
    StepBudget budget;
    int sequences_left = 0;
    bool short_of_room = false;

    bool step_is_full(int unplanned = 1) const {
      return budget.RoomFor(unplanned) <= 0 || sequences_left == 0;
    }
  };

  bool HasPlace(const Replica& replica) const {
    return replica.up && Count(replica.running) < limits_.max_sequences;
  }
  // If all places are taken, frees one for the next sequence from a submission that has more than its share.
  void YieldPlace();
  void SetBudgets();
  void ContinueRunning(Replica& replica);
  // Preempts the youngest sequences until `sequence` has room. Returns false if it cannot run in this step.
  bool MakeRoom(Replica& replica, Sequence& sequence);
  void Admit();
  // Starts a sequence from its hit and from what the KvStore adds to it. Returns false if that has to wait.
  bool Start(Replica& replica, Sequence& sequence, CacheManager::Hit hit);
  // Returns whether a replica can begin no sequence with that many positions in this step. A restore counts
  // like the prefill that it replaces, so that later sequences find its prefix in memory.
  bool IsBusy(const Replica& replica, int unplanned) const;
  CacheManager::Hit Match(const Replica& replica, const Sequence& sequence) const;
  // Returns how many of a sequence's leading positions need not be computed, if a cache has them.
  static int MostReusable(const Sequence& sequence);
  // Returns how many of a sequence's leading positions the prefix cache may ever hold.
  int MostShareable(const Sequence& sequence) const;
  // Returns the tokens, among a sequence's first `positions`, that the prefix cache may hold.
  std::span<const TokenId> Shareable(const Sequence& sequence, int positions) const;
  // Returns how many positions a sequence can have in this step.
  static int ChunkLength(const Replica& replica, const Sequence& sequence);
  static void Assign(Replica& replica, Sequence& sequence);
  // Takes a running sequence from its replica, and queues it again.
  void Requeue(Sequence& sequence);
  void Evict(Sequence& sequence);

  ModelLimits limits_;
  CacheLayout cache_layout_;
  int stages_;
  PrefixCaching prefix_caching_;
  KvTransfers transfers_;
  ChunkPolicy chunks_;
  std::vector<Replica> replicas_;
  AdmissionQueue waiting_;
  std::int64_t preemptions_ = 0;
  std::int64_t restored_tokens_ = 0;
};

}  // namespace moiety
