#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace moiety {

// A child process that ends when this object does.
class Process {
 public:
  struct Command {
    std::filesystem::path program;  // Looked up on PATH if it has no folder.
    std::vector<std::string> arguments;
    std::string extra_variable;  // "NAME=value", added to this process's environment.
  };

  // Starts the child in its own process group, so that a terminal's Ctrl-C reaches only the parent. Of the
  // parent's descriptors, the child keeps only standard output and standard error.
  explicit Process(const Command& command);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  pid_t pid() const { return pid_; }

  // Returns how the child ended, such as "was killed by SIGKILL", or nothing while it runs. Does not wait.
  std::optional<std::string> Ending();
  void Kill();

 private:
  pid_t pid_ = 0;
  std::optional<std::string> ending_;
};

// Has the kernel kill this process when the thread that started it ends, however that happens. A child calls
// this first. Returns false if the parent has gone already.
bool DieWithParent(pid_t parent);

}  // namespace moiety
