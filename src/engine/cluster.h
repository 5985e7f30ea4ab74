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
#include "engine/process.h"

namespace moiety {

// A worker as the engine's thread reaches it: its connection, its process, and its answers in the handshake.
struct WorkerHandle {
  // How far the handshake has got.
  enum class Stage { kStarting, kOffered, kProbing, kProbed, kSetUp };

  ControlServer::Client client;
  std::optional<Process> process;  // Set for a local worker.
  std::optional<int> rank;         // Known from the start for a local worker.
  Stage stage = Stage::kStarting;
  Offer offer;
  std::optional<int> gpu_turn;
  Probed probed;
  std::chrono::duration<double> unanswered{0};  // The time for which the next answer has been awaited.

  std::string Describe() const;
  // A key that is equal for probed workers whose weights share one memory.
  std::string Memory() const { return offer.machine + probed.gpu; }
};

// The set of workers, as processes and connections. It starts local workers, checks those that join, passes
// on their messages, and notices when one ends. The Coordinator decides what to do about any of that.
//
// Local workers die with the thread that constructs the cluster, so that thread must outlive it.
class Cluster {
 public:
  struct Event {
    int rank = 0;
    std::optional<Message> message;  // From a worker that has been set up, or any heartbeat.
    // Without a message, the worker has ended, and is forgotten. `reason` completes "rank N ...".
    std::string reason;
    std::optional<Failure> failure;
  };

  explicit Cluster(const ParallelPlan& plan);
  ~Cluster();

  const std::string& endpoint() const { return endpoint_; }
  std::list<WorkerHandle>& workers() { return workers_; }
  WorkerHandle* At(int rank);
  // By rank.
  std::vector<WorkerHandle*> Assigned() const;
  // Why the latest worker that was turned away was. Empty if none was.
  const std::string& last_refusal() const { return last_refusal_; }

  void Spawn(int rank);
  void Assign(WorkerHandle& worker, int rank);
  void Send(const WorkerHandle& worker, const Message& message) { server_.Send(worker.client, message); }
  // Ends the worker with a Dismissal or a Rejoin, and forgets it.
  void Dismiss(WorkerHandle& worker, const Message& farewell);
  void DismissAll(const Dismissal& dismissal);
  // The same for a fault, which is then an event.
  void End(WorkerHandle& worker, const std::string& reason, std::optional<Failure> failure = {});

  // Waits briefly for an event, or until `wake_fd` can be read.
  std::optional<Event> Poll(int wake_fd);
  // Looks for workers that have ended or have not come up.
  void Tick(std::chrono::duration<double> elapsed);
  // Whether a worker has made an offer or answered a probe since the last call.
  // The news waits for the queued events, so that a rank's old worker is known to be gone before it gets a
  // new one.
  bool TakeNews() { return events_.empty() && std::exchange(has_news_, false); }
  void MakeNews() { has_news_ = true; }

 private:
  WorkerHandle& Enrol(ControlServer::Client client);
  void Handle(WorkerHandle& worker, Message message);
  void Greet(WorkerHandle& worker, const Hello& hello);
  void Consider(WorkerHandle& worker, Offer offer);
  void Accept(WorkerHandle& worker, Probed probed);
  void Relay(int rank, Gather gather);

  const ParallelPlan& plan_;
  std::string endpoint_;
  std::string kernels_;  // Those of the cluster. Empty until they are known.
  std::string gpu_kernels_;
  ControlServer server_;

  std::list<WorkerHandle> workers_;
  std::list<WorkerHandle> dying_;  // Killed, and not yet reaped.
  std::map<ControlServer::Client, WorkerHandle*> by_client_;
  std::map<int, WorkerHandle*> by_rank_;
  std::deque<Event> events_;
  bool has_news_ = false;
  std::string last_refusal_;

  std::uint32_t epoch_ = 0;
  std::map<std::vector<int>, Gather> gathers_;  // By members.
};

}  // namespace moiety
