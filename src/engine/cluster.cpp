#include "engine/cluster.h"

#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/random.h"

namespace moiety {
namespace {

using namespace std::chrono_literals;

constexpr auto kCheckInterval = 25ms;
// Until a worker's first heartbeat: its libraries may be coming from a slow disk.
constexpr auto kStartTimeout = 60s;

std::filesystem::path FindWorker(const EngineOptions& options) {
  if (!options.worker_path.empty()) return options.worker_path;
  std::error_code ignored;
  const auto beside =
      std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path() / "moiety-worker";
  return exists(beside, ignored) ? beside : beside.filename();
}

}  // namespace

Cluster::Cluster(const Layout& layout, std::uint32_t epoch, const EngineOptions& options)
    : setup_{.layout = layout,
             .epoch = epoch,
             .heartbeat_ms = static_cast<int>(std::min(options.heartbeat_timeout * 1000 / 4, 100.0))},
      heartbeat_timeout_(options.heartbeat_timeout),
      server_(fmt::format("moiety-{:016x}", RandomBits())) {
  for (int rank = 0; rank < Count(layout.ranks); ++rank) {
    const std::string name = fmt::format("{:016x}{:016x}", RandomBits(), RandomBits());
    workers_.emplace_back(name,
                          Process::Command{.program = FindWorker(options),
                                           .arguments = {server_.endpoint(), std::to_string(getpid())},
                                           .extra_variable = fmt::format("{}={}", kWorkerIdVariable, name)});
    rank_of_name_[name] = rank;
    rank_of_name_[name + std::string(kHeartbeatSuffix)] = rank;
  }
}

// Workers hold nothing that needs saving. Killed together, they free their memory in parallel.
Cluster::~Cluster() {
  for (Worker& worker : workers_) worker.process.Kill();
}

std::optional<Cluster::Event> Cluster::Poll(int wake_fd) {
  CheckHealth();
  const std::optional<ControlServer::Envelope> envelope = server_.Receive(kCheckInterval, wake_fd);
  if (!envelope) return std::nullopt;
  const auto known = rank_of_name_.find(envelope->sender);
  if (known == rank_of_name_.end()) return std::nullopt;

  Event event{known->second, Decode(envelope->bytes)};
  Worker& worker = workers_[event.rank];
  worker.silence = 0s;
  worker.beating |= std::holds_alternative<Heartbeat>(event.message);
  if (const auto* failure = std::get_if<Failure>(&event.message)) failure->Throw(event.rank);
  if (const auto* hello = std::get_if<Hello>(&event.message)) {
    Greet(event.rank, *hello);
    return std::nullopt;
  }
  if (auto* gather = std::get_if<Gather>(&event.message)) {
    Collect(event.rank, std::move(gather->messages.at(0)));
    return std::nullopt;
  }
  return event;
}

void Cluster::Collect(int rank, std::string message) {
  gathered_.messages.resize(workers_.size());
  gathered_.messages[rank] = std::move(message);
  if (std::ranges::any_of(gathered_.messages, &std::string::empty)) return;
  for (int each = 0; each < Count(workers_); ++each) Send(each, gathered_);
  gathered_ = {};
}

void Cluster::Greet(int rank, const Hello& hello) {
  if (hello.version != MOIETY_VERSION) {
    Fail<RankError>("moiety-worker is version {}, but this library is {}", Quoted(hello.version),
                    MOIETY_VERSION);
  }
  setup_.rank = rank;
  Send(rank, setup_);
}

void Cluster::CheckHealth() {
  const Clock::time_point now = Clock::now();
  if (now - last_check_ < kCheckInterval) return;
  // Time in which this thread did not run (Ctrl-Z, a paused machine) is not the workers' silence.
  const Seconds elapsed = std::min<Seconds>(now - last_check_, 2 * kCheckInterval);
  last_check_ = now;
  for (int rank = 0; rank < Count(workers_); ++rank) {
    Worker& worker = workers_[rank];
    if (const auto ending = worker.process.Ending())
      Fail<RankError>("rank {} (pid {}) {}", rank, pid(rank), *ending);
    worker.silence += elapsed;
    const Seconds limit =
        worker.beating ? heartbeat_timeout_ : std::max<Seconds>(heartbeat_timeout_, kStartTimeout);
    if (worker.silence > limit) {
      Fail<RankError>("rank {} (pid {}) has been silent for more than {} s", rank, pid(rank), limit.count());
    }
  }
}

}  // namespace moiety
