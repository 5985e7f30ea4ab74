// moiety-worker: the process of one rank. The engine starts it; it is not for running by hand.

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "base/log.h"
#include "engine/control.h"
#include "engine/process.h"
#include "engine/worker.h"

namespace moiety {
namespace {

// On a thread and a connection of its own, so that neither a long step nor a long load delays it.
std::jthread StartHeartbeat(const std::string& endpoint, const std::string& name, const Setup& setup,
                            const std::atomic<std::int64_t>& loaded) {
  auto control = std::make_unique<ControlClient>(endpoint, name + std::string(kHeartbeatSuffix));
  const std::chrono::milliseconds interval(setup.heartbeat_ms);
  return std::jthread([control = std::move(control), interval, &loaded](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(interval)) control->Send(Heartbeat{loaded});
  });
}

[[noreturn]] void Serve(const std::string& endpoint, const std::string& name) {
  ControlClient control(endpoint, name);
  control.Send(Hello{MOIETY_VERSION});
  const auto setup = std::get<Setup>(control.Receive());
  std::atomic<std::int64_t> loaded = 0;
  const std::jthread heartbeat = StartHeartbeat(endpoint, name, setup, loaded);
  try {
    // Before the threads start and the weights are touched, so that both land on the rank's nodes.
    if (!Topology().Pin(setup.layout.ranks[setup.rank].affinity)) {
      LogWarning(fmt::format("rank {} could not be pinned to its NUMA node", setup.rank));
    }
    const auto all_gather = [&](const std::string& message, std::span<const int>) {
      control.Send(Gather{{message}});
      return std::get<Gather>(control.Receive()).messages;
    };
    Worker worker(setup, {setup.rank, Count(setup.layout.ranks), all_gather}, loaded);
    control.Send(Ready{std::string(worker.kernels())});
    for (;;) control.Send(worker.Run(std::get<StepPlan>(control.Receive())));
  } catch (const std::exception& error) {
    control.Send(Failure::From(error));
  }
  // The coordinator ends this process. Exiting now could get the exit noticed before its reason.
  for (;;) pause();
}

}  // namespace
}  // namespace moiety

int main(int argc, char** argv) {
  const char* name = std::getenv(moiety::kWorkerIdVariable);
  if (argc != 3 || name == nullptr) {
    std::fputs("moiety-worker is started by the moiety engine, not by hand\n", stderr);
    return 2;
  }
  try {
    if (moiety::DieWithParent(std::stoi(argv[2]))) moiety::Serve(argv[1], name);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "moiety-worker: %s\n", error.what());
  }
  return 1;
}
