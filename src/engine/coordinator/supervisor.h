#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "engine/coordinator/membership.h"
#include "moiety/engine.h"

namespace moiety {

// The Supervisor's timeouts and restart policy.
struct SupervisorConfig {
  // Takes the timeouts and `restart_workers` from the options.
  static SupervisorConfig For(const EngineOptions& options);

  bool restart_workers = true;
  Seconds start_timeout{0};    // Until a worker's first heartbeat. Each timeout in a row doubles it.
  Seconds vacancy_timeout{0};  // The time after which a vacant extra slot is dropped.
  // Returns the role for a worker that no slot needs, given the present roles.
  std::function<Role(std::span<const Role>)> extra_role;
};

// The policy that keeps rank slots filled: restarts and reloads with back-off, the deadline of a start, the
// slot for a worker that joins, and the use of spares. All of its state is in the slots.
//
// An extra slot is an expert-only one that was opened for a worker that no slot needed. A spare is a remote
// worker that holds only experts but could run attention.
class Supervisor {
 public:
  // A decision of the Supervisor, which the Coordinator executes.
  struct Action {
    enum class Kind {
      kStartWorker,
      kEndSilentStart,
      kCallSpare,  // The worker of `rank` is to join again, for a vacant slot with attention.
      kDropSlot,
      kResumeLoads,
    };

    Kind kind;
    int rank = 0;
    std::string reason;  // Why the rank's worker has to go. Completes "rank N ...".
  };

  // The slots that `membership` has now are the layout's own, and are never dropped.
  Supervisor(SupervisorConfig config, Membership& membership);

  // Assigns a slot to a remote worker, and returns its rank: a vacant one of the lowest replica, else a
  // vacant expert-only one, else an extra one.
  int Join(WorkerInfo::Kind kind);
  // Opens a slot for a new replica. A local slot's worker is started at the next tick.
  void Open(const Role& role);
  // Undoes the retirement of a slot, whose worker may have left already.
  void Reinstate(int rank);
  // Marks a slot vacant, and schedules its restart.
  void Vacate(int rank, std::string reason);
  // Notes that a worker's load has failed, and schedules when it may load again.
  void PauseLoads(int rank, std::string reason);

  // Whether some slot's first replacement is starting and sends heartbeats. Requests wait for it as for a
  // load.
  bool ReplacementIsStarting() const;

  // Advances the slots' timers, and returns the actions that have fallen due.
  std::vector<Action> Tick(Seconds elapsed);

 private:
  void BeginStart(RankSlot& slot) const;
  Seconds StartTimeout(const RankSlot& slot) const;
  // Returns the rank of a spare that `actions` does not call already, if there is one.
  std::optional<int> FindSpare(std::span<const Action> actions) const;

  SupervisorConfig config_;
  Membership& membership_;
  int first_extra_rank_;
  bool grows_locally_;
};

}  // namespace moiety
