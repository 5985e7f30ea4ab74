#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/futex.h"
#include "engine/control.h"
#include "engine/process.h"

namespace moiety {

// The worker processes of this host: starts them, talks to them, and notices when one is lost.
//
// The workers die with the thread that constructs this, so that thread must outlive it.
class Cluster {
 public:
  struct Event {
    int rank;
    Message message;  // A Heartbeat, Ready or StepResult.
  };

  Cluster(const Layout& layout, std::uint32_t epoch, const EngineOptions& options);
  ~Cluster();

  int pid(int rank) const { return workers_[rank].process.pid(); }

  void Send(int rank, const Message& message) { server_.Send(workers_[rank].name, message); }

  // Waits briefly for an event, or until `wake_fd` can be read. Throws if a worker has failed, died or
  // fallen silent.
  std::optional<Event> Poll(int wake_fd);

 private:
  using Seconds = std::chrono::duration<double>;

  struct Worker {
    Worker(std::string worker_name, const Process::Command& command)
        : name(std::move(worker_name)), process(command) {}

    std::string name;
    Process process;
    Seconds silence{0};
    bool beating = false;
  };

  void Greet(int rank, const Hello& hello);
  void Collect(int rank, std::string message);
  void CheckHealth();

  Setup setup_;
  Gather gathered_;
  Seconds heartbeat_timeout_;
  ControlServer server_;
  std::deque<Worker> workers_;
  std::unordered_map<std::string, int> rank_of_name_;
  Clock::time_point last_check_ = Clock::now();
};

}  // namespace moiety
