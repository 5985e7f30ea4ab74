#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/cluster.h"
#include "engine/coordinator/membership.h"
#include "engine/memory_plan.h"

namespace moiety {

// Works out what each worker may use of its machine, and how fast it is beside the others.
class WorkerProbe {
 public:
  WorkerProbe(const ParallelPlan& plan, Cluster& cluster) : plan_(plan), cluster_(cluster) {}

  // Gives the slots for other hosts to the workers that wait, if there are enough of them. Otherwise says how
  // many are missing.
  std::string AssignFirstWorkers();

  // For assigned workers that have made their offers.
  void Probe(std::span<WorkerHandle* const> workers, FunctionRef<Role(int rank)> role_of);
  // Of workers that have answered their probes, and have loaded nothing yet.
  std::vector<Resources> ResourcesOf(std::span<WorkerHandle* const> workers);
  // The bytes that a probed worker which joins a running engine has for experts. Negative if it has too
  // little memory for its role.
  struct Room {
    std::int64_t expert_bytes = 0;
    std::string shortfall;  // Completes "rank N ...", for when the worker is refused.
  };
  Room RoomOf(const WorkerHandle& worker, const Resources& resources, std::span<const RankSlot> slots,
              int pages) const;

 private:
  static int Number(std::map<std::string, int>& numbers, const std::string& name);

  const ParallelPlan& plan_;
  Cluster& cluster_;
  std::map<int, moiety::Probe> local_probes_;  // By rank, so that a restarted worker gets the same share.
  std::map<std::string, int> hosts_;
  double usual_speed_ = 0;
};

}  // namespace moiety
