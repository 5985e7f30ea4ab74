#pragma once

#include <string>
#include <utility>
#include <vector>

#include "engine/coordinator/expert_placement_manager.h"
#include "engine/coordinator/load_counter.h"
#include "engine/coordinator/membership.h"
#include "engine/coordinator/step_manager.h"
#include "engine/coordinator/watchdog.h"

namespace moiety {

struct CoordinatorConfig {
  StepManagerConfig steps;
  ExpertPlacementConfig experts;
  std::vector<Role> roles;
  Placement placement;
  Seconds heartbeat_timeout{2};
  Seconds recovery_timeout{60};
  int load_interval = 1000;  // The steps over which the experts' load is counted.
  bool moves_experts = false;
};

// Every decision of a running engine: events in, commands out. It has no socket, thread or clock, so that a
// simulator can drive it.
//
// An epoch is a fixed set of ranks with links between them. When one of them is lost, the epoch and its steps
// in flight are abandoned, and the next begins as soon as some replica is whole and every expert is loaded
// somewhere. Any other change waits for the steps in flight to commit.
class Coordinator {
 public:
  // A Dismissal is a worker's last. Its slot is vacant from then on.
  struct Command {
    int rank;
    Message message;
  };

  explicit Coordinator(CoordinatorConfig config);

  void Add(Sequence sequence) { steps_.Add(std::move(sequence)); }
  void Allow(RequestId id, TokenMask allowed) { steps_.Allow(id, std::move(allowed)); }
  void Cancel(RequestId id) { steps_.Cancel(id); }

  // Returns the new slot's rank.
  int OpenSlot(const Role& role) { return membership_.Open(role); }
  // Both return false, and change nothing, if the ranks' experts would not fit on the others.
  bool Retire(std::span<const int> ranks);
  // This one and all later ones.
  bool RetireReplicas(int first);

  // A worker has taken a vacant slot.
  void Arrive(int rank, const RankCapacity& capacity);
  // Only from a slot's present worker.
  void Receive(int rank, Message message);
  // `reason` completes "rank N ...".
  void Lose(int rank, const std::string& reason);
  void Tick(Seconds elapsed);

  // What follows from the events so far.
  std::vector<Command> TakeCommands();
  std::vector<Output> TakeOutputs() { return steps_.TakeOutputs(); }

  const std::vector<Membership::RankSlot>& slots() const { return membership_.slots(); }
  // Whether the rank has been part of a formed epoch since its worker came.
  bool IsUp(int rank) const { return rank < Count(up_) && up_[rank]; }
  bool IsLoading(int rank) const {
    return slots()[rank].state != Membership::State::kVacant && experts_.IsLoading(rank);
  }
  // Every replica serves, nothing is loading, and nobody is leaving.
  bool steady() const;
  // That, and no expert-only rank is missing either.
  bool settled() const;
  // Whether an epoch serves, or is being formed.
  bool can_serve() const { return phase_ != Phase::kDown; }
  int uncovered_experts() const { return uncovered_experts_; }
  const LoadCounter& expert_load() const { return expert_load_; }
  std::string Faults() const { return membership_.Faults(); }
  std::int64_t ExpertBytes(int rank) const { return experts_.HeldBytes(rank); }
  EngineStats stats() const;

 private:
  enum class Phase { kDown, kForming, kServing };

  void Send(int rank, Message message) { commands_.push_back({rank, std::move(message)}); }
  bool InEpoch(int rank) const { return phase_ != Phase::kDown && rank < Count(roles_) && roles_[rank]; }
  void OnResult(int rank, StepResult result);
  void Vacate(int rank, Dismissal dismissal);
  void AbandonEpoch();

  // Brings the loads, the epoch and the routes in line with the slots.
  void Reconcile();
  void StartLoads();
  void FormEpoch(Roles roles);
  void SendRoutes();
  void PlanSteps();

  CoordinatorConfig config_;
  Membership membership_;
  ExpertPlacementManager experts_;
  StepManager steps_;
  Watchdog watchdog_;
  std::vector<Command> commands_;

  Phase phase_ = Phase::kDown;
  std::uint32_t epoch_ = 0;
  Roles roles_;
  int unformed_ = 0;
  std::vector<bool> up_;
  bool slots_changed_ = true;
  bool routes_are_stale_ = false;
  bool awaits_boundary_ = false;

  std::string shortfall_;  // What keeps an epoch from forming, unless loads in progress will mend it.
  Seconds outage_{0};      // The time with a shortfall since the last epoch served.
  std::int64_t failovers_ = 0;
  int uncovered_experts_ = 0;

  LoadCounter expert_load_;
  Seconds since_report_;
  int steps_since_review_ = 0;
  StepId review_step_;  // The placement is reviewed when all have reported on this step.
  int awaited_reports_ = 0;
};

}  // namespace moiety
