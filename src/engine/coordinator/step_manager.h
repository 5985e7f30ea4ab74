#pragma once

#include <deque>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "engine/coordinator/overlap_policy.h"
#include "engine/coordinator/scheduler.h"
#include "engine/coordinator/watchdog.h"
#include "engine/layout.h"
#include "engine/step.h"
#include "moiety/engine.h"

namespace moiety {

struct StepManagerConfig {
  Layout layout;
  int max_model_len = 0;
  std::vector<TokenId> end_tokens;
  Overlap overlap = Overlap::kOff;
  PrefixCaching prefix_caching = PrefixCaching::kNothing;
};

// Owns the requests and turns them into steps.
//
// A step is a transaction. Its sequences advance, and their pages are freed, only when every rank has
// answered. Steps commit in the order that they were planned, and as many are in flight as there are stages.
class StepManager {
 public:
  explicit StepManager(StepManagerConfig config);

  // The sequence has been validated, and has a seed if it draws.
  void Add(Sequence sequence);
  void Allow(RequestId id, TokenMask allowed);
  void Cancel(RequestId id);
  void Tick(Seconds elapsed);

  // From now on steps are for these ranks. No step is in flight.
  void Begin(std::uint32_t epoch, const Roles& roles);
  // Forgets the steps in flight. They wrote over no committed position, so they can be planned again.
  void Abandon();
  // The replica's KV cache is gone. No step is in flight.
  void LoseReplica(int replica);
  // Ends every request. No step is in flight.
  void FailAll(const std::string& reason);

  // The next step's plans, by rank. Empty if there is nothing to do until another event.
  std::vector<std::optional<StepPlan>> Plan(bool reports_load);
  // Not if the step is of an old epoch, or has been abandoned or answered.
  bool Awaits(int rank, StepId id) const;
  // For an answer that is awaited. Returns false if it does not fit its plan.
  bool OnResult(int rank, StepResult result);

  bool in_flight() const { return !in_flight_.empty(); }
  std::vector<Output> TakeOutputs() { return std::exchange(outputs_, {}); }
  EngineStats stats() const;

 private:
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
  void OnFirstStep(const ScheduledChunk& work);
  void Commit(Step& step);
  Output Advance(const ScheduledChunk& work, ChunkResult result);
  FinishReason ReasonToFinish(const Sequence& sequence, const SamplingParams& params) const;
  void Fail(Sequence& sequence, const std::string& reason);
  void Forget(Sequence& sequence);

  StepManagerConfig config_;
  std::map<RequestId, Sequence> sequences_;
  Scheduler scheduler_;
  OverlapPolicy overlap_;
  std::uint32_t epoch_ = 0;
  Roles roles_;
  std::vector<std::vector<int>> answering_ranks_;  // By replica, then by slice.
  std::deque<Step> in_flight_;
  std::uint64_t planned_ = 0;
  Seconds now_{0};
  std::map<RequestId, Seconds> masks_due_;  // The next step waits for these masks, until those times.
  std::vector<Output> outputs_;
  EngineStats stats_;
};

}  // namespace moiety
