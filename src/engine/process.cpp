#include "engine/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>
#include <thread>

#include "base/error.h"

namespace moiety {

Process::Process(const Command& command) {
  Command own = command;  // exec takes strings that are not const.
  std::string program = own.program.string();
  std::vector<char*> arguments = {program.data()};
  for (std::string& argument : own.arguments) arguments.push_back(argument.data());
  arguments.push_back(nullptr);
  std::vector<char*> variables = {own.extra_variable.data()};
  for (char** variable = environ; *variable != nullptr; ++variable) variables.push_back(*variable);
  variables.push_back(nullptr);

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t no_signals;
  sigemptyset(&no_signals);
  posix_spawnattr_setsigmask(&attributes, &no_signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  int error = posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
  if (error == 0) error = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  if (error == 0)
    error = posix_spawnp(&pid_, program.c_str(), &actions, &attributes, arguments.data(), variables.data());
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  if (error != 0) Fail<RankError>("cannot start {}: {}", program, SystemMessage(error));
}

Process::~Process() {
  Kill();
  // The wait is bounded, since not even SIGKILL ends a process that is stuck in a read from a dead disk.
  for (int waited_ms = 0; waited_ms < 10'000 && !Ending(); ++waited_ms) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

std::optional<std::string> Process::Ending() {
  if (ending_) return ending_;
  int status = 0;
  const pid_t result = waitpid(pid_, &status, WNOHANG);
  if (result < 0 && errno == ECHILD) {
    ending_ = "ended";  // The host program has reaped it.
  } else if (result == pid_ && WIFSIGNALED(status)) {
    const char* name = sigabbrev_np(WTERMSIG(status));
    ending_ = name != nullptr ? fmt::format("was killed by SIG{}", name) : "was killed by a signal";
  } else if (result == pid_ && WIFEXITED(status)) {
    ending_ = fmt::format("exited with status {}", WEXITSTATUS(status));
  }
  return ending_;
}

void Process::Kill() {
  if (!Ending()) kill(pid_, SIGKILL);
}

bool DieWithParent(pid_t parent) { return prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent; }

}  // namespace moiety
