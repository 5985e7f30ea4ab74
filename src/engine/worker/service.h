#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace moiety {

struct ServiceOptions {
  std::string endpoint;
  std::string name;
  std::optional<std::string> master_addr;  // Set for a worker that the engine did not start.
  std::optional<std::string> model;        // Unset: the coordinator's path.
  std::optional<int> threads;
  std::optional<std::int64_t> memory_limit;
  bool expert_only = false;
  int launcher_rank = 0;
  double join_timeout = 60;
  char** arguments = nullptr;  // Of this process, to start it afresh.
};

// Joins the coordinator and does as it says, and then ends the process. It throws if it cannot connect.
[[noreturn]] void Serve(const ServiceOptions& options);

}  // namespace moiety
