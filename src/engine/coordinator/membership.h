#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/layout.h"
#include "moe/balance.h"

namespace moiety {

using Seconds = std::chrono::duration<double>;

// The coordinator's record of a worker that has answered its probe.
struct WorkerInfo {
  enum class Kind {
    kLocal,       // Started by the engine.
    kRemote,      // Joined by itself, and can take any rank.
    kExpertOnly,  // Joined by itself, and must not run attention.
  };

  Kind kind = Kind::kLocal;
  RankCapacity capacity;  // `room` is all of the worker's memory for experts.

  // Used only in status reports.
  std::string host_name;
  int pid = 0;
  int threads = 0;
  std::string kernels;
};

// The state of one rank. A slot keeps its number and its role while workers come and go.
struct RankSlot {
  enum class State {
    kVacant,
    kStarting,  // A worker is assigned, and has not answered its probe yet.
    kLoading,   // The worker is reading its first weights.
    kReady,     // The worker can be part of an epoch.
    kUp,        // The worker has been part of a formed epoch.
  };

  Role role;
  bool local = false;  // The engine starts this rank's workers.
  State state = State::kVacant;
  bool retired = false;              // The worker is to leave, and none is to follow.
  bool has_share = true;             // False for an added slot until its first worker gets experts.
  std::string last_fault;            // Why the last worker left.
  std::optional<WorkerInfo> worker;  // The last worker to arrive, kept after it has left.
  std::int64_t loaded_bytes = 0;     // Bytes loaded by the present worker.
  std::int64_t expert_rows = 0;      // Rows computed by all of the slot's workers.
  std::string load_fault;            // Why the present worker's last load failed. Empty if it did not.

  // The Supervisor's state.
  Seconds backoff{0};                    // The delay of the next restart.
  std::optional<Seconds> restart_in;     // Set while a local worker is due to be started.
  std::optional<Seconds> first_beat_in;  // Set while a starting worker owes its first heartbeat.
  std::optional<Seconds> drop_in;        // The time until an extra slot is dropped. Runs while it is vacant.
  Seconds load_backoff{0};               // The pause after the last failed load.
  std::optional<Seconds> load_again_in;  // Set while the worker gets no load, since its last one failed.
  int silent_starts = 0;                 // Workers that sent no heartbeat in time, since the last arrived.
  bool start_has_failed = false;         // Some worker has left while starting, since the last arrived.
  bool has_called_spare = false;         // Whether a spare has been called for this vacancy.

  bool has_arrived() const { return state >= State::kLoading; }
  bool is_missing() const { return !retired && !has_arrived(); }
  bool is_leaving() const { return retired && has_arrived(); }
  bool is_being_refilled() const { return !retired && (state == State::kStarting || restart_in); }
};

// The cluster's rank slots, and what follows from their states.
class Membership {
 public:
  // The first `local_ranks` slots are local.
  Membership(const std::vector<Role>& roles, int local_ranks);

  const std::vector<RankSlot>& slots() const { return slots_; }
  RankSlot& operator[](int rank) { return slots_.at(rank); }
  // Returns the number of replicas that are not retired, whole or not.
  int replicas() const;
  // Reopens a retired and vacant slot with this role, or adds one. Returns its rank.
  int Open(const Role& role, bool local);

  // Returns the roles that the ready ranks can take now. The ranks of a replica that is incomplete or retired
  // only serve their experts.
  Roles Available() const;
  // Whether a worker has arrived in every slot of some replica, loaded or not.
  bool HasCompleteReplica() const;
  // Returns "; rank N ..." for each of the first few ranks that are missing or cannot load.
  std::string Faults() const;

 private:
  // Returns, for each replica, whether all of its slots pass the test.
  std::vector<bool> Replicas(FunctionRef<bool(const RankSlot&)> passes) const;

  std::vector<RankSlot> slots_;
};

}  // namespace moiety
