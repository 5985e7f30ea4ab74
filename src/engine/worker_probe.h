#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/cluster.h"
#include "engine/coordinator/membership.h"
#include "engine/memory_plan.h"

namespace moiety {

// The worker handshake's probing phase: it works out each worker's share of its machine's cores, GPUs and
// memory, and its speed relative to the others.
class WorkerProbe {
 public:
  WorkerProbe(const ParallelPlan& plan, Cluster& cluster) : plan_(plan), cluster_(cluster) {}

  // Assigns the remote ranks to the waiting workers, and returns an empty string. If too few workers are
  // waiting, assigns none and returns a message with their number.
  std::string AssignFirstWorkers();

  // Sends a Probe to each of these workers, which must have a rank and have sent an Offer.
  void Probe(std::span<WorkerHandle* const> workers, FunctionRef<Role(int rank)> role_of);
  // Returns the resources of workers that have answered their probes and have loaded nothing yet.
  std::vector<Resources> ResourcesOf(std::span<WorkerHandle* const> workers);
  // The memory for experts of a probed worker that joins a running engine. `expert_bytes` is negative if the
  // worker has too little memory for its role.
  struct Room {
    std::int64_t expert_bytes = 0;
    std::string shortfall;  // Completes "rank N ...", for when the worker is refused.
  };
  Room RoomOf(const WorkerHandle& worker, const Resources& resources, std::span<const RankSlot> slots,
              int blocks) const;

 private:
  static int Number(std::map<std::string, int>& numbers, const std::string& name);

  const ParallelPlan& plan_;
  Cluster& cluster_;
  std::map<int, moiety::Probe> local_probes_;  // By rank, so that a restarted worker gets the same share.
  std::map<std::string, int> hosts_;
  double usual_speed_ = 0;  // The median speed of the first CPU workers.
};

}  // namespace moiety
