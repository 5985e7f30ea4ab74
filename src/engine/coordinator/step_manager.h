#pragma once

#include <deque>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "engine/coordinator/draft_planner.h"
#include "engine/coordinator/overlap_policy.h"
#include "engine/coordinator/scheduler.h"
#include "engine/coordinator/watchdog.h"
#include "engine/layout.h"
#include "engine/step.h"
#include "moiety/engine.h"

namespace moiety {

// The limits and policies by which steps are planned.
struct StepManagerConfig {
  Layout layout;
  int max_model_len = 0;
  std::vector<TokenId> end_tokens;
  Overlap overlap = Overlap::kOff;
  PrefixCaching prefix_caching = PrefixCaching::kNothing;
  int lookback = 0;  // As in ModelConfig.
  DraftMethod draft_method = DraftMethod::kNgram;
  bool adapts_drafts = true;  // As SpeculativeConfig::adaptive.
  KvTransferConfig transfers;
  ChunkPolicy::Config chunks;
  int vocab_size = 0;
};

// The owner of the requests, which turns them into steps and commits the results.
//
// A step is a transaction. Its sequences advance, and their pages are freed, only when every rank has
// answered. Steps commit in the order that they were planned, and as many are in flight as there are stages.
class StepManager {
 public:
  explicit StepManager(StepManagerConfig config);

  // Adds a request, which must have been validated, and must have a seed if it samples.
  void Add(Sequence sequence);
  void Allow(RequestId id, Allowance allowance);
  void Cancel(RequestId id);
  void Tick(Seconds elapsed);

  // Begins an epoch: later steps are planned for these ranks. No step may be in flight.
  void Begin(std::uint32_t epoch, const Roles& roles);
  // Drops the steps in flight. They overwrote no committed position, so they can be planned again.
  void Abandon();
  // Requeues the requests of a replica whose KV cache is gone. No step may be in flight.
  void LoseReplica(int replica);
  // Fails every request. No step may be in flight.
  void FailAll(const std::string& reason);

  // Returns the next step's plans, by rank. Empty if there is nothing to do until another event.
  std::vector<std::optional<StepPlan>> Plan(bool reports_load);
  // Returns whether a rank's result is still wanted: the step is in flight, and the rank has not answered.
  bool Awaits(int rank, StepId id) const;
  // Records an awaited result, and commits any finished steps. Returns false if it does not fit its plan.
  bool OnResult(int rank, StepResult result);

  // Returns the messages, with their ranks, that save and restore KV pages. Send them before any later plan.
  std::vector<std::pair<int, Message>> TakeTransfers();
  // Records a rank's CacheRead or CacheWritten. Returns false if it does not fit its question.
  bool OnTransfer(const Role& role, Message answer);
  void StopSaving() { scheduler_.transfers().StopSaving(); }
  bool is_saving() const { return scheduler_.transfers().is_saving(); }

  bool in_flight() const { return !in_flight_.empty(); }
  std::int64_t committed() const { return stats_.steps; }
  std::vector<Output> TakeOutputs() { return std::exchange(outputs_, {}); }
  EngineStats stats() const;

 private:
  // A step in flight, with the results that have come in.
  struct Step {
    StepId id;
    std::vector<std::vector<ScheduledChunk>> work;  // By replica.
    int most_tokens = 0;
    int micro_batches = 1;
    std::vector<std::optional<StepResult>> results;  // By rank.
    int awaited = 0;
  };

  bool Answers(const Role& role) const {
    return role.attends() && role.stage + 1 == Count(config_.layout.stages);
  }
  // Returns a rank's index within its replica.
  int PartOf(const Role& role) const { return role.stage * config_.layout.tensor_slices + role.slice; }
  void OnFirstStep(const ScheduledChunk& work);
  void Commit(Step& step);
  void RecordTime(const Step& step);
  Output Advance(const ScheduledChunk& work, ChunkResult result);
  // Appends the draws up to the first that the draft did not foresee, or that ends the sequence.
  void TakeDraws(const ScheduledChunk& work, std::span<Draw> draws, Output& output);
  // Has a sequence's next tokens proposed after its new output, and awaits its next mask.
  void PrepareNextTokens(const ScheduledChunk& work, std::span<const Logprob> mtp_draft, Output& output);
  void Fail(Sequence& sequence, const std::string& reason);
  void Forget(Sequence& sequence);

  StepManagerConfig config_;
  std::map<RequestId, Sequence> sequences_;
  Scheduler scheduler_;
  OverlapPolicy overlap_;
  StopRules stops_;
  DraftPlanner drafts_;
  std::uint32_t epoch_ = 0;
  Roles roles_;
  std::vector<std::vector<int>> answering_ranks_;    // By replica, then by slice.
  std::map<std::pair<int, int>, int> rank_of_part_;  // By replica and PartOf.
  std::deque<Step> in_flight_;
  std::uint64_t planned_ = 0;
  Seconds now_{0};
  std::map<RequestId, Seconds> masks_due_;  // The token masks that the next step waits for, with deadlines.
  std::vector<Output> outputs_;
  EngineStats stats_;
};

}  // namespace moiety
