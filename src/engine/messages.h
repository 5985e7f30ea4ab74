#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "engine/layout.h"
#include "engine/step.h"

// The control messages between the coordinator and its workers:
//
//   Hello -> Setup -> a few rounds of Gather -> Ready, then StepPlan -> StepResult for each step.
//
// Heartbeats flow from Setup on. A Failure is a worker's last message.

namespace moiety {

// Holds the name under which a worker connects. It is random, so no other process can speak for the worker.
inline constexpr const char* kWorkerIdVariable = "MOIETY_WORKER_ID";
// Follows that name on the heartbeats' connection.
inline constexpr std::string_view kHeartbeatSuffix = "/beat";

struct Hello {
  std::string version;
};

struct Setup {
  int rank = 0;
  Layout layout;
  std::uint32_t epoch = 0;
  int heartbeat_ms = 0;
};

// From a worker, its own message. From the coordinator, every rank's.
struct Gather {
  std::vector<std::string> messages;
};

struct Heartbeat {
  std::int64_t loaded_bytes = 0;
};

struct Ready {
  std::string kernels;
};

// An exception, in a form that can travel.
struct Failure {
  enum class Kind { kInvalidArgument, kCheckpoint, kOutOfMemory, kOther };

  Kind kind = Kind::kOther;
  std::string message;

  static Failure From(const std::exception& error);
  [[noreturn]] void Throw(int rank) const;
};

using Message = std::variant<Hello, Setup, Gather, Heartbeat, Ready, StepPlan, StepResult, Failure>;

std::string Encode(const Message& message);
Message Decode(std::string_view bytes);

}  // namespace moiety
