#pragma once

#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "engine/coordinator/coordinator.h"
#include "engine/kv_folder.h"
#include "engine/mailbox.h"
#include "engine/trace_file.h"
#include "engine/worker_probe.h"

namespace moiety {

// The engine's event loop, on a thread of its own. It connects the Coordinator to a clock, the workers and
// the callers: it gathers the first workers, and from then on only feeds in events and executes commands.
class Driver {
 public:
  Driver(ParallelPlan plan, Mailbox& mailbox);

  // Runs until the engine is closed. Throws if the engine cannot start.
  void Run();

 private:
  // Returns the time since the last call, or nothing if that is less than a tick.
  std::optional<Seconds> Elapsed();

  // Waits until every rank has a probed worker. Returns false if the engine has been closed.
  bool GatherWorkers();
  // Fits the model to the gathered workers, and constructs the coordinator.
  void StartCoordinator();
  // Opens kv_cache_dir for pages as these workers compute them.
  KvTransferConfig OpenKvFolder(std::span<WorkerHandle* const> workers);
  // Stops saving pages if this worker's could differ from the first workers'.
  void GuardKvFolder(int rank, const Offer& offer);
  // Takes in the pages that are still on their way to kv_cache_dir, for a short while.
  void FinishSaves();
  // Runs one round of the event loop. Returns false if the engine has been closed.
  bool RunOnce();

  void Handle(Cluster::Event event);
  void Execute(Coordinator::Command command);
  void Tick(Seconds elapsed);

  // Takes the workers that join a running engine through their next step of the handshake.
  void AdvanceNewcomers();
  // Sends a probed worker its Setup. Returns false instead if the coordinator refuses the worker.
  bool SetUp(WorkerHandle& worker, const Resources& resources, std::int64_t expert_room);
  // Logs a rank's fault, and keeps it for Engine::health. Throws while the engine starts.
  void ReportFailure(int rank, const std::string& reason);
  void PublishStatus();

  ParallelPlan plan_;  // A copy, since the first workers' memory may move its stages.
  Mailbox& mailbox_;
  std::optional<TraceFile> trace_;
  Cluster cluster_;
  WorkerProbe probe_;
  std::optional<KvFolder> kv_folder_;
  // The identities of the first workers, which the folder's keys cover.
  std::set<std::uint64_t> builds_;
  std::set<std::uint64_t> checkpoints_;
  std::unique_ptr<Coordinator> coordinator_;  // Null until the first workers are gathered.
  Layout layout_;
  Deadline last_tick_ = Clock::now();

  int max_model_len_ = 0;
  std::int64_t first_load_bytes_ = 0;
  std::vector<RankFailure> failures_;
  std::int64_t published_reports_ = -1;
};

}  // namespace moiety
