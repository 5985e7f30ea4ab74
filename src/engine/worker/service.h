#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace moiety {

// The settings of a worker process, from its command line and environment.
struct ServiceOptions {
  std::string endpoint;
  std::string name;
  std::optional<std::string> master_addr;  // Set for a worker that the engine did not start.
  std::optional<std::string> model;        // The model's folder or file. If unset, the coordinator's path.
  std::optional<int> threads;
  std::optional<std::int64_t> memory_limit;
  bool expert_only = false;
  int launcher_rank = 0;
  double join_timeout = 60;
  char** arguments = nullptr;  // This process's argv, for restarting it.
};

// Joins the coordinator and handles its messages until the process exits. Throws if it cannot connect.
[[noreturn]] void Serve(const ServiceOptions& options);

}  // namespace moiety
