#pragma once

#include <exception>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "engine/coordinator/expert_placement_manager.h"
#include "engine/coordinator/load_counter.h"
#include "engine/coordinator/membership.h"
#include "engine/coordinator/step_manager.h"
#include "engine/coordinator/supervisor.h"
#include "engine/coordinator/watchdog.h"
#include "engine/coordinator/weight_ledger.h"

namespace moiety {

// The Coordinator's settings, with the initial roles and expert placement.
struct CoordinatorConfig {
  StepManagerConfig steps;
  ExpertPlacementConfig experts;
  SupervisorConfig supervisor;
  std::vector<Role> roles;
  int local_ranks = 0;  // The number of leading ranks whose workers the engine starts.
  Placement placement;
  Seconds heartbeat_timeout{2};
  Seconds recovery_timeout{60};
  Seconds resize_timeout{60};  // Time in which a rank loads does not count.
  int load_interval = 1000;    // The number of steps between reviews of the experts' load.
  bool moves_experts = false;
};

// The state machine that makes every decision of a running engine: events in, commands out. It has no socket,
// thread or clock, so that a simulator can drive it.
//
// An epoch is a fixed set of ranks with links between them. When one of them is lost, the epoch and its steps
// in flight are abandoned, and the next begins as soon as some replica is whole and every expert is loaded
// somewhere. Any other change waits for the steps in flight to commit.
class Coordinator {
 public:
  // The command to start a local worker process.
  struct StartWorker {};
  // The command to report a fault that has cost no rank. `reason` completes "rank N ...".
  struct ReportFault {
    std::string reason;
  };

  // An action that the driver is to take for a rank. A Dismissal or a Rejoin is a worker's last message.
  struct Command {
    int rank;
    std::variant<Message, StartWorker, ReportFault> action;
  };

  // The first workers are gathered beforehand, since the placement depends on them. Each must Arrive before
  // any other event.
  explicit Coordinator(CoordinatorConfig config);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  // Events from callers.

  void Add(Sequence sequence) { steps_.Add(std::move(sequence)); }
  void Allow(RequestId id, Allowance allowance) { steps_.Allow(id, std::move(allowance)); }
  void Cancel(RequestId id) { steps_.Cancel(id); }
  void StopSaving() { steps_.StopSaving(); }
  // Adds replicas, or retires the last ones. The next resize must wait for this one's result.
  void Resize(int replicas);

  // Events from workers.

  // Reserves a slot for a remote worker that has sent its Offer. Returns the slot's rank.
  int Join(WorkerInfo::Kind kind) { return supervisor_.Join(kind); }
  // Admits a rank's worker once it has answered its probe. Returns false if it has too little memory.
  bool Arrive(int rank, WorkerInfo worker);
  // Handles a message from a rank's present worker.
  void Receive(int rank, Message message);
  // Evicts a rank whose worker has ended or is at fault. `reason` completes "rank N ...".
  void Lose(int rank, const std::string& reason) { Evict(rank, reason, Dismissal{reason}); }

  void Tick(Seconds elapsed);

  // Commands, outputs and state.

  std::vector<Command> TakeCommands();
  // Returns only those that move KV pages, for an engine that is closing.
  std::vector<Command> TakeTransfers();
  std::vector<Output> TakeOutputs() { return steps_.TakeOutputs(); }
  // Returns each resize's outcome once: a null pointer for success, else the error.
  std::optional<std::exception_ptr> TakeResizeResult() { return std::exchange(resize_result_, {}); }

  const std::vector<RankSlot>& slots() const { return membership_.slots(); }
  // Whether all of the first workers have come up. Until then, a lost rank is an error.
  bool started() const { return started_; }
  // Whether every replica serves, nothing is loading, and no rank is leaving.
  bool steady() const;
  // Whether the engine is steady, and no expert-only rank is missing either.
  bool settled() const;
  // Whether an epoch serves, or is being formed.
  bool can_serve() const { return phase_ != Phase::kDown; }
  // Whether KV pages are on their way from the ranks to the KvStore.
  bool is_saving() const { return steps_.is_saving(); }
  int uncovered_experts() const { return uncovered_experts_; }
  const LoadCounter& expert_load() const { return expert_load_; }
  std::int64_t ExpertBytes(int rank) const { return experts_.HeldBytes(rank); }
  EngineStats stats() const;

 private:
  enum class Phase { kDown, kForming, kServing };

  // A resize in progress: the target, and the time that has counted against resize_timeout.
  struct PendingResize {
    int replicas = 0;
    Seconds waited{0};
    std::vector<int> retired;  // The ranks that a shrink has retired.
  };

  void Send(int rank, Message message) { commands_.push_back({rank, std::move(message)}); }
  bool InEpoch(int rank) const { return phase_ != Phase::kDown && rank < Count(roles_) && roles_[rank]; }
  void OnLoaded(int rank, const Loaded& loaded);
  void OnLoadFailed(int rank, const std::string& error);
  void OnCorrupted(int rank, int sender);
  void OnFormed(int rank);
  void OnResult(int rank, StepResult result);
  void Supervise(const Supervisor::Action& action);

  // Vacates a slot, and abandons the epoch if the rank was in it.
  void Evict(int rank, const std::string& reason, Message farewell);
  void Vacate(int rank, const std::string& reason, Message farewell);
  // Dismisses the worker of a retired slot.
  void Release(int rank);
  // Retires these slots. Returns false, and changes nothing, if their experts would not fit on the others.
  bool Retire(std::span<const int> ranks);
  void AbandonEpoch();

  // Retires the replicas that a pending shrink removes, as soon as all other attention ranks have arrived.
  void TryShrink();
  // Takes the retired replicas back if no other is complete any more. TryShrink then starts afresh.
  void UndoShrinkIfNeeded();
  void TickResize(Seconds elapsed);
  void EndResize(std::exception_ptr error);

  // Brings the loads, the epoch and the routes in line with the slots.
  void Reconcile();
  // Returns whether a rank's first load is to wait for the survivors' loads.
  bool GivesWay(const RankSlot& newcomer) const;
  void StartLoads();
  void FormEpoch(Roles roles);
  void SendRoutes();
  void PlanSteps();

  CoordinatorConfig config_;
  Membership membership_;
  Supervisor supervisor_;
  ExpertPlacementManager experts_;
  WeightLedger ledger_;
  StepManager steps_;
  Watchdog watchdog_;
  std::vector<Command> commands_;

  bool started_ = false;
  Phase phase_ = Phase::kDown;
  std::uint32_t epoch_ = 0;
  Roles roles_;       // The roles in the present epoch.
  int unformed_ = 0;  // The number of ranks that have yet to answer the epoch's Form.
  bool slots_changed_ = true;
  bool routes_are_stale_ = false;
  bool awaits_boundary_ = false;  // A new epoch waits for the steps in flight.

  std::optional<PendingResize> resize_;
  std::optional<std::exception_ptr> resize_result_;

  std::string shortfall_;  // Why no epoch can form. Empty if loads in progress will fix that.
  Seconds outage_{0};      // The time with a shortfall since the last epoch served.
  std::int64_t failovers_ = 0;
  WeightReads reads_;
  std::int64_t checksum_errors_ = 0;
  int uncovered_experts_ = 0;

  LoadCounter expert_load_;
  Seconds since_report_;
  int steps_since_review_ = 0;
  StepId review_step_;  // The placement is reviewed when all ranks have reported on this step.
  int awaited_reports_ = 0;
};

}  // namespace moiety
