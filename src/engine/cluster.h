#pragma once

#include <chrono>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/control.h"
#include "engine/parallel_plan.h"
#include "engine/plan_delta.h"
#include "engine/process.h"

namespace moiety {

// The engine thread's handle on one worker: its connection, its process and its handshake replies.
struct WorkerHandle {
  // How far the handshake has got.
  enum class Stage { kStarting, kOffered, kProbing, kProbed, kSetUp };

  ControlServer::Client client;
  std::optional<Process> process;  // Set for a local worker.
  std::optional<int> rank;         // Known from the start for a local worker.
  Stage stage = Stage::kStarting;
  Offer offer;
  std::optional<Split> cores;  // The share that it was given.
  std::optional<int> local_gpu_index;
  Probed probed;
  PlanDelta sent_plans;
  std::chrono::duration<double> unanswered{0};  // Time spent waiting for the next handshake reply.

  std::string Describe() const;
  // Returns a key that is equal for probed workers whose weights share one memory.
  std::string Memory() const { return offer.machine + probed.gpu; }
};

// The set of worker processes and their connections. It starts local workers, checks those that join,
// forwards their messages, and notices when one ends. The Coordinator decides how to react.
//
// Local workers die with the thread that constructs the cluster, so that thread must outlive it.
class Cluster {
 public:
  // A message from a rank's worker, or the news that the worker has ended.
  struct Event {
    int rank = 0;
    std::optional<Message> message;  // Until a worker is set up, only its heartbeats are forwarded.
    // Without a message, the worker has ended and been removed, and `reason` completes "rank N ...".
    std::string reason;
    std::optional<Failure> failure;
  };

  explicit Cluster(const ParallelPlan& plan);
  ~Cluster();

  const std::string& endpoint() const { return endpoint_; }
  std::list<WorkerHandle>& workers() { return workers_; }
  WorkerHandle* At(int rank);
  // Returns the workers that have a rank, in rank order.
  std::vector<WorkerHandle*> Assigned() const;
  // Returns why the last worker without a rank was refused, or an empty string if none was.
  const std::string& last_refusal() const { return last_refusal_; }

  void Spawn(int rank);
  void Assign(WorkerHandle& worker, int rank);
  void Send(const WorkerHandle& worker, const Message& message) { server_.Send(worker.client, message); }
  // Ends the worker with a Dismissal or a Rejoin, and removes it. Drops its queued messages.
  void Dismiss(WorkerHandle& worker, const Message& farewell);
  void DismissAll(const Dismissal& dismissal);
  // Dismisses a worker because of a fault, and queues an Event if the worker had a rank.
  void End(WorkerHandle& worker, const std::string& reason, std::optional<Failure> failure = {});

  // Waits briefly for an event, or until `wake_fd` can be read.
  std::optional<Event> Poll(int wake_fd);
  // Ends the workers whose process has exited or whose handshake has timed out.
  void Tick(std::chrono::duration<double> elapsed);
  // Returns whether a worker has sent an Offer or a Probed since the last call.
  bool TakeHandshakeProgress() { return std::exchange(handshake_progressed_, false); }
  void MarkHandshakeProgress() { handshake_progressed_ = true; }

 private:
  WorkerHandle& Register(ControlServer::Client client);
  void Handle(WorkerHandle& worker, Message message);
  void OnHello(WorkerHandle& worker, const Hello& hello);
  void OnOffer(WorkerHandle& worker, Offer offer);
  void OnProbed(WorkerHandle& worker, Probed probed);
  // Collects a rank's part of an all-gather. Once all members have sent theirs, sends each the result.
  void Relay(int rank, Gather gather);

  const ParallelPlan& plan_;
  std::string endpoint_;
  std::string kernels_;      // The instruction set that all workers must share. Empty until it is known.
  std::string gpu_kernels_;  // The GPU kernels that all GPU workers must share. Empty until they are known.
  // With experts on demand, the identity of each copy of the checkpoint as first seen. By machine and path.
  std::map<std::pair<std::string, std::string>, std::uint64_t> checkpoints_;
  ControlServer server_;

  std::list<WorkerHandle> workers_;
  std::list<WorkerHandle> dying_;  // Killed, and not yet reaped.
  std::map<ControlServer::Client, WorkerHandle*> by_client_;
  std::map<int, WorkerHandle*> by_rank_;
  std::deque<Event> events_;
  bool handshake_progressed_ = false;
  std::string last_refusal_;

  std::uint32_t epoch_ = 0;
  std::map<std::vector<int>, Gather> gathers_;  // The all-gathers of the latest epoch, by member list.
};

}  // namespace moiety
