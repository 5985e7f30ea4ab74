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

// The workers, as processes and connections. It starts the local ones, checks those that come, passes on
// what they say, and notices when one ends. What to do about any of that is decided elsewhere.
//
// Local workers die with the thread that constructs this, so that thread must outlive it.
class Cluster {
 public:
  struct Worker {
    enum class Stage { kStarting, kOffered, kProbing, kProbed, kSetUp };

    ControlServer::Client client;
    std::optional<Process> process;
    std::optional<int> rank;  // Known from the start for a local one.
    Stage stage = Stage::kStarting;
    Offer offer;
    std::optional<int> gpu_turn;
    Probed probed;

    std::chrono::duration<double> unanswered{0};
    std::int64_t loaded_bytes = 0;

    std::string Describe() const;
    // Equal for probed workers whose weights share one memory.
    std::string Memory() const { return offer.machine + probed.gpu; }
  };

  struct Event {
    int rank = 0;
    std::optional<Message> message;  // From a worker that has been set up.
    // Without a message, the worker has ended, and is forgotten. `reason` completes "rank N ...".
    std::string reason;
    std::optional<Failure> failure;
  };

  explicit Cluster(const ParallelPlan& plan);
  ~Cluster();

  const std::string& endpoint() const { return endpoint_; }
  std::list<Worker>& workers() { return workers_; }
  Worker* At(int rank);
  // By rank.
  std::vector<Worker*> Assigned() const;
  // Why the latest worker that was turned away was. Empty if none was.
  const std::string& last_refusal() const { return last_refusal_; }

  void Spawn(int rank);
  void Assign(Worker& worker, int rank);
  void Send(const Worker& worker, const Message& message) { server_.Send(worker.client, message); }
  // Ends the worker with a Dismissal or a Rejoin, and forgets it.
  void Dismiss(Worker& worker, const Message& farewell);
  void DismissAll(const Dismissal& dismissal);
  // The same for a fault, which is then an event.
  void End(Worker& worker, const std::string& reason, std::optional<Failure> failure = {});

  // Waits briefly for an event, or until `wake_fd` can be read.
  std::optional<Event> Poll(int wake_fd);
  // Looks for workers that have ended or have not come up.
  void Tick(std::chrono::duration<double> elapsed);
  // Whether a worker has made an offer or answered a probe since the last call.
  bool TakeNews() { return std::exchange(has_news_, false); }
  void MakeNews() { has_news_ = true; }

 private:
  Worker& Enrol(ControlServer::Client client);
  void Handle(Worker& worker, Message message);
  void Greet(Worker& worker, const Hello& hello);
  void Consider(Worker& worker, Offer offer);
  void Accept(Worker& worker, Probed probed);
  void Relay(int rank, Gather gather);

  const ParallelPlan& plan_;
  std::string endpoint_;
  std::string kernels_;  // Those of the cluster. Empty until they are known.
  std::string gpu_kernels_;
  ControlServer server_;

  std::list<Worker> workers_;
  std::list<Worker> dying_;  // Killed, and not yet reaped.
  std::map<ControlServer::Client, Worker*> by_client_;
  std::map<int, Worker*> by_rank_;
  std::deque<Event> events_;
  bool has_news_ = false;
  std::string last_refusal_;

  std::uint32_t epoch_ = 0;
  std::map<std::vector<int>, Gather> gathers_;  // By members.
};

}  // namespace moiety
