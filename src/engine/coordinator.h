#pragma once

#include <deque>
#include <optional>
#include <unordered_map>
#include <vector>

#include "engine/scheduler.h"
#include "engine/step.h"
#include "moiety/engine.h"

namespace moiety {

struct CoordinatorConfig {
  int replicas = 1;
  ModelLimits limits;
  int max_model_len = 0;
  std::vector<TokenId> end_tokens;
  std::uint32_t epoch = 0;
  int max_steps_in_flight = 1;
};

// Owns the requests and turns them into steps: events in, commands out. It has no socket, thread or clock.
//
// A step is a transaction. Its sequences advance, and their pages are freed, only when every rank has
// answered; steps commit in the order that they were planned.
class Coordinator {
 public:
  explicit Coordinator(CoordinatorConfig config);

  // The sequence has been validated, and has a seed if it draws.
  void Add(Sequence sequence);
  void Cancel(RequestId id);

  // The next step's plans, by rank. Empty if there is nothing to do until another event.
  std::vector<StepPlan> PlanStep();

  // Returns the output of the steps that this answer lets commit. An answer to a step that is not in
  // flight is ignored.
  std::vector<Output> OnResult(int rank, StepResult result);

  EngineStats stats() const;

 private:
  struct Step {
    StepId id;
    std::vector<std::vector<Work>> work;
    std::vector<std::optional<StepResult>> results;
    int awaited = 0;
  };

  void Commit(Step& step, std::vector<Output>& outputs);
  Output Advance(const Work& work, ChunkResult result);
  FinishReason ReasonToFinish(const Sequence& sequence, const SamplingParams& params) const;
  void Forget(Sequence& sequence);

  CoordinatorConfig config_;
  std::unordered_map<RequestId, Sequence> sequences_;
  Scheduler scheduler_;
  std::deque<Step> in_flight_;
  std::uint64_t planned_ = 0;
  EngineStats stats_;
};

}  // namespace moiety
