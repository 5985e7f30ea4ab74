#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/coordinator/coordinator.h"
#include "engine/mailbox.h"
#include "engine/trace_file.h"
#include "engine/worker_probe.h"

namespace moiety {

// The engine's thread. It gives the coordinator what it lacks: a clock, the workers and the callers.
class Driver {
 public:
  Driver(const ParallelPlan& plan, Mailbox& mailbox);

  // Returns when the engine is closed. Throws if it cannot start.
  void Run();

 private:
  using Worker = Cluster::Worker;

  // What is known of a rank across its workers.
  struct RankSlot {
    RankInfo info;
    bool local = false;                // The engine starts its workers.
    std::optional<std::int64_t> room;  // For experts, as its last worker had it.
    std::optional<Seconds> restart_in;
    Seconds next_delay{0};
    Seconds vacant_for{0};
    bool has_called_spare = false;
  };

  // The time since the last call, or nothing if that is very short.
  std::optional<Seconds> Elapsed();

  // Both return false if the engine has been closed.
  bool GatherWorkers();
  bool Turn();

  void Begin();
  void Handle(Cluster::Event event);
  void Carry(Coordinator::Command command);
  void Tick(Seconds elapsed);

  void SetUp(Worker& worker, const Resources& resources, std::int64_t expert_room);
  void Publish();

  // Keeping the slots filled: driver_seats.cpp.
  void AddSlot(int rank, const Role& role, bool local);
  void OnVacancy(int rank, const std::string& reason, bool is_error);
  void Tend(RankSlot& slot, Seconds elapsed);
  // Has a worker that could attend, but only holds experts, join again. Returns whether there was one.
  bool CallSpare();
  void AdmitNewcomers();
  int SlotFor(const Offer& offer);
  void SetUpNewcomer(Worker& worker);
  void BeginResize(int replicas);
  void ContinueResize(Seconds elapsed);

  const ParallelPlan& plan_;
  Mailbox& mailbox_;
  std::optional<TraceFile> trace_;
  Cluster cluster_;
  WorkerProbe probe_;
  std::unique_ptr<Coordinator> coordinator_;
  Layout layout_;
  std::vector<RankSlot> slots_;
  Deadline last_tick_ = Clock::now();

  bool started_ = false;  // Until then, a lost rank is an error.
  int max_model_len_ = 0;
  std::int64_t first_load_bytes_ = 0;
  std::vector<RankFailure> failures_;
  std::int64_t published_reports_ = -1;
  int replicas_;
  std::optional<Seconds> resize_wait_;  // Set during a resize: the time in which nothing was loading.
};

}  // namespace moiety
