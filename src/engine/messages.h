#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "checkpoint/fingerprint.h"
#include "engine/layout.h"
#include "engine/step.h"
#include "moe/balance.h"

// The control messages between the coordinator (right) and a worker (left). Each side takes them in order.
//
//   Joining    Hello -> Welcome, Offer -> Probe, Probed -> Setup
//   Loading    <- Load, Loaded ->                      at any time, beside the steps
//   An epoch   <- Form, some rounds of Gather, Formed ->
//   Serving    <- Routes, whenever they change; <- StepPlan, StepResult or Broken ->
//
// Heartbeats flow from Welcome on. Abandon ends an epoch, and Dismissal, Rejoin or Failure the worker.

namespace moiety {

// Holds the name under which a local worker connects. It is random, so no other process can speak for it.
inline constexpr const char* kWorkerIdVariable = "MOIETY_WORKER_ID";
// Follows a worker's name on the heartbeats' connection.
inline constexpr std::string_view kHeartbeatSuffix = "/beat";

// Hello and Dismissal must never change, so that a worker of any version can be told that it is the wrong
// one.
struct Hello {
  std::string version;
};

struct Dismissal {
  std::string reason;
  bool is_error = true;
};

// The worker is to start afresh and join again, to take another slot.
struct Rejoin {};

struct Welcome {
  ModelSource source;
  Fingerprint fingerprint;
  int heartbeat_ms = 0;
};

// From a worker that has found the right checkpoint.
struct Offer {
  std::string host_name;
  std::string host;     // Equal for workers that fail together.
  std::string machine;  // Equal for workers that share memory.
  std::string cores;    // Equal for workers of a machine that may use the same cores.
  int pid = 0;
  int launcher_rank = 0;
  bool expert_only = false;
  std::string kernels;
  std::int64_t free_memory = 0;
  std::optional<std::int64_t> memory_limit;
};

struct Probe {
  Split cores;  // The worker's share of those that it may use.
  std::optional<int> threads;
  bool measures_speed = false;
  std::optional<int> gpu_turn;  // For a rank on a GPU: a number that no other on its machine has.
};

struct Probed {
  int threads = 0;
  double speed = 1;
  std::string kernels;
  std::string gpu;  // Equal for workers that share one. Empty on a CPU.
  std::int64_t free_gpu_memory = 0;
};

struct Setup {
  int rank = 0;
  Role role;
  Layout layout;
  std::string meeting_host;  // Leads to the network of the other hosts.
  bool traces = false;
};

// A worker's first also loads what its role needs. It has one at a time.
struct Load {
  std::vector<ExpertShard> shards;
  bool urgent = true;  // The rank serves nothing meanwhile, so it may use all of its threads.
};

struct Loaded {};

struct Form {
  std::uint32_t epoch = 0;
  Roles roles;
};

// From a worker, its own message. From the coordinator, every member's.
struct Gather {
  std::uint32_t epoch = 0;
  std::vector<int> members;
  std::vector<std::string> messages;
};

struct Formed {
  std::uint32_t epoch = 0;
};

struct Routes {
  std::vector<LayerRoutes> layers;    // Empty for those of other stages.
  std::vector<ExpertShard> unneeded;  // To be freed.
};

struct Abandon {
  std::uint32_t epoch = 0;
};

// In place of a StepResult or of Formed.
struct Broken {
  std::uint32_t epoch = 0;
  int lost_rank = -1;
  std::string error;  // Why that rank could not connect.
};

// The counters matter only in that they change.
struct Heartbeat {
  std::int64_t loaded_bytes = 0;
  std::uint64_t tasks = 0;  // Rises while the rank computes.
  std::uint64_t waits = 0;  // Rises while it waits for others.
  // Of the latest long wait.
  std::uint32_t epoch = 0;
  int awaited_rank = -1;
  int silence_ms = 0;  // The time for which nothing has come from that rank.
};

// An exception, in a form that can travel.
struct Failure {
  enum class Kind { kInvalidArgument, kCheckpoint, kOutOfMemory, kOther };

  Kind kind = Kind::kOther;
  std::string message;

  static Failure From(const std::exception& error);
  [[noreturn]] void Throw(const std::string& who) const;
};

using Message =
    std::variant<Hello, Dismissal, Welcome, Offer, Probe, Probed, Setup, Load, Loaded, Form, Gather, Formed,
                 Routes, StepPlan, StepResult, Abandon, Broken, Heartbeat, Failure, Rejoin>;

std::string Encode(const Message& message);
Message Decode(std::string_view bytes);

}  // namespace moiety
