#include "engine/cluster.h"

#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"
#include "ops/cpu/isa.h"

// Defined in programs that use an installed moiety, by cmake/moiety-config.cmake.
extern "C" [[gnu::weak]] const char* MoietyInstalledWorker();

namespace moiety {
namespace {

using namespace std::chrono_literals;

constexpr auto kPollInterval = 10ms;
// The timeout of each handshake reply. Long, since a worker's libraries may be on a slow disk.
constexpr auto kStartTimeout = 60s;

std::filesystem::path FindWorker(const EngineOptions& options) {
  if (!options.worker_path.empty()) return options.worker_path;
  std::error_code ignored;
  auto beside = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path() / "moiety-worker";
  if (exists(beside, ignored)) return beside;
  if (MoietyInstalledWorker != nullptr && std::filesystem::exists(MoietyInstalledWorker(), ignored))
    return MoietyInstalledWorker();
  return beside.filename();
}

ControlServer::Client HeartbeatClient(const ControlServer::Client& client) {
  return {client.name + std::string(kHeartbeatSuffix), client.remote};
}

}  // namespace

std::string WorkerHandle::Describe() const {
  if (process) return fmt::format("pid {}", process->pid());
  return stage == Stage::kStarting ? "no process"
                                   : fmt::format("pid {} on {}", offer.pid, Quoted(offer.host_name));
}

Cluster::Cluster(const ParallelPlan& plan) : plan_(plan) {
  const EngineOptions& options = plan.options;
  if (plan.local_ranks > 0) kernels_ = cpu::Name(cpu::ChooseIsa());
  if (!plan.listens) return;
  const std::string host = options.master_addr.value_or("127.0.0.1");
  const int port = options.master_port.value_or(kDefaultMasterPort);
  server_.Listen(host, port);
  endpoint_ = fmt::format("{}:{}", host, port);
}

// Workers hold nothing that needs saving. Killed together, they free their memory in parallel.
Cluster::~Cluster() {
  try {
    DismissAll({"is no longer needed: the engine has closed", /*is_error=*/false});
  } catch (const std::exception& error) {
    LogWarning(error.what());  // The workers exit all the same, when their connections close.
  }
}

WorkerHandle* Cluster::At(int rank) {
  const auto found = by_rank_.find(rank);
  return found == by_rank_.end() ? nullptr : found->second;
}

std::vector<WorkerHandle*> Cluster::Assigned() const {
  std::vector<WorkerHandle*> assigned;
  assigned.reserve(by_rank_.size());
  for (const auto& entry : by_rank_) assigned.push_back(entry.second);
  return assigned;
}

WorkerHandle& Cluster::Register(ControlServer::Client client) {
  WorkerHandle& worker = workers_.emplace_back();
  worker.client = std::move(client);
  by_client_[worker.client] = by_client_[HeartbeatClient(worker.client)] = &worker;
  return worker;
}

void Cluster::Spawn(int rank) {
  WorkerHandle& worker = Register({fmt::format("{:016x}{:016x}", RandomBits(), RandomBits())});
  Assign(worker, rank);
  try {
    worker.process.emplace(Process::Command{
        .program = FindWorker(plan_.options),
        .arguments = {"--connect", server_.local_endpoint(), "--parent", std::to_string(getpid())},
        .extra_variable = fmt::format("{}={}", kWorkerIdVariable, worker.client.name)});
  } catch (const Error& error) {
    End(worker, fmt::format("did not start: {}", error.what()));
  }
}

void Cluster::Assign(WorkerHandle& worker, int rank) {
  worker.rank = rank;
  by_rank_[rank] = &worker;
  // The end of the rank's last worker may still be queued, and must not be taken for this one's.
  std::erase_if(events_, [&](const Event& event) { return event.rank == rank; });
}

void Cluster::Dismiss(WorkerHandle& worker, const Message& farewell) {
  // Sends on the main and the heartbeat connection, since either of the worker's threads may be stuck.
  for (const ControlServer::Client& client : {worker.client, HeartbeatClient(worker.client)}) {
    if (client.remote) server_.Send(client, farewell);
    by_client_.erase(client);
  }
  if (worker.rank) {
    by_rank_.erase(*worker.rank);
    std::erase_if(events_, [&](const Event& event) { return event.rank == worker.rank && event.message; });
  }
  if (worker.process) worker.process->Kill();
  const auto place =
      std::ranges::find_if(workers_, [&](const WorkerHandle& each) { return &each == &worker; });
  dying_.splice(dying_.end(), workers_, place);
}

void Cluster::DismissAll(const Dismissal& dismissal) {
  while (!workers_.empty()) Dismiss(workers_.front(), dismissal);
}

void Cluster::End(WorkerHandle& worker, const std::string& reason, std::optional<Failure> failure) {
  const std::optional<int> rank = worker.rank;
  const std::string described = fmt::format("({}) {}", worker.Describe(), reason);
  if (!rank) {
    last_refusal_ = worker.stage == WorkerHandle::Stage::kStarting ? reason : described;
    LogWarning("a worker " + last_refusal_);
  }
  Dismiss(worker, Dismissal{reason});
  if (rank) events_.push_back({.rank = *rank, .reason = described, .failure = std::move(failure)});
}

std::optional<Cluster::Event> Cluster::Poll(int wake_fd) {
  std::optional<ControlServer::Envelope> envelope;
  if (events_.empty()) envelope = server_.Receive(kPollInterval, wake_fd);
  if (envelope) {
    const auto known = by_client_.find(envelope->sender);
    WorkerHandle* worker = known == by_client_.end() ? nullptr : known->second;
    std::optional<Message> message;
    std::string problem = "has closed its connection";
    try {
      if (envelope->bytes && (worker != nullptr || envelope->sender.remote))
        message = Decode(*envelope->bytes);
    } catch (const Error& error) {
      problem = fmt::format("cannot be understood: {}", error.what());
    }
    if (worker == nullptr && message && std::holds_alternative<Hello>(*message))
      worker = &Register(envelope->sender);
    if (worker != nullptr && message) Handle(*worker, std::move(*message));
    if (worker != nullptr && !message) End(*worker, problem);
  }
  if (events_.empty()) return std::nullopt;
  Event event = std::move(events_.front());
  events_.pop_front();
  return event;
}

void Cluster::Handle(WorkerHandle& worker, Message message) {
  if (auto* failure = std::get_if<Failure>(&message)) {
    End(worker, "failed: " + failure->message, *failure);
  } else if (const auto* hello = std::get_if<Hello>(&message)) {
    OnHello(worker, *hello);
  } else if (auto* offer = std::get_if<Offer>(&message)) {
    OnOffer(worker, std::move(*offer));
  } else if (auto* probed = std::get_if<Probed>(&message)) {
    OnProbed(worker, std::move(*probed));
  } else if (!worker.rank ||
             (worker.stage != WorkerHandle::Stage::kSetUp && !std::holds_alternative<Heartbeat>(message))) {
    return;
  } else if (auto* gather = std::get_if<Gather>(&message)) {
    Relay(*worker.rank, std::move(*gather));
  } else {
    events_.push_back({*worker.rank, std::move(message)});
  }
}

void Cluster::OnHello(WorkerHandle& worker, const Hello& hello) {
  if (hello.version != MOIETY_VERSION) {
    return End(worker, fmt::format("is version {}, but the coordinator is {}", Quoted(hello.version),
                                   MOIETY_VERSION));
  }
  const double heartbeat_ms = std::min(plan_.options.heartbeat_timeout * 1000 / 4, 100.0);
  Send(worker, Welcome{plan_.source, plan_.fingerprint, static_cast<int>(heartbeat_ms),
                       /*wants_identities=*/plan_.options.kv_cache_dir || plan_.source.expert_memory});
}

void Cluster::OnOffer(WorkerHandle& worker, Offer offer) {
  if (kernels_.empty()) kernels_ = offer.kernels;
  worker.unanswered = {};
  worker.stage = WorkerHandle::Stage::kOffered;
  const Offer& made = worker.offer = std::move(offer);
  if (!cpu::GiveSameBits(made.kernels, kernels_) && !plan_.options.allow_mixed_isa) {
    return End(worker,
               fmt::format("has the instruction set {}, but the cluster has {}; MOIETY_ISA can make them "
                           "equal, or allow_mixed_isa accepts results that depend on the layout",
                           Quoted(made.kernels), Quoted(kernels_)));
  }
  // The ledger cannot check experts that no rank has loaded yet.
  if (plan_.source.expert_memory &&
      checkpoints_.try_emplace({made.machine, made.model}, made.checkpoint).first->second !=
          made.checkpoint) {
    return End(worker, fmt::format("is refused: the files of {} have changed since the engine started, which "
                                   "expert_memory_bytes does not allow",
                                   made.model));
  }
  handshake_progressed_ = true;
}

void Cluster::OnProbed(WorkerHandle& worker, Probed probed) {
  if (!probed.gpu.empty() && gpu_kernels_.empty()) gpu_kernels_ = probed.kernels;
  if (!probed.gpu.empty() && probed.kernels != gpu_kernels_ && !plan_.options.allow_mixed_isa) {
    return End(worker,
               fmt::format("has a GPU of {}, but the cluster has {}; allow_mixed_isa accepts results that "
                           "depend on the layout",
                           Quoted(probed.kernels), Quoted(gpu_kernels_)));
  }
  worker.probed = std::move(probed);
  worker.stage = WorkerHandle::Stage::kProbed;
  handshake_progressed_ = true;
}

void Cluster::Relay(int rank, Gather gather) {
  if (gather.epoch > epoch_) gathers_.clear();
  epoch_ = std::max(epoch_, gather.epoch);
  const auto place = std::ranges::find(gather.members, rank);
  if (gather.epoch < epoch_ || place == gather.members.end() || gather.messages.size() != 1) return;
  Gather& all = gathers_[gather.members];
  all.messages.resize(gather.members.size());
  all.messages[place - gather.members.begin()] = std::move(gather.messages.front());
  if (std::ranges::any_of(all.messages, &std::string::empty)) return;
  const Message answer = Gather{epoch_, {}, std::exchange(all.messages, {})};
  for (const int member : gather.members) {
    if (const WorkerHandle* worker = At(member)) Send(*worker, answer);
  }
}

void Cluster::Tick(std::chrono::duration<double> elapsed) {
  dying_.remove_if([](WorkerHandle& worker) { return !worker.process || worker.process->Ending(); });
  for (auto next = workers_.begin(); next != workers_.end();) {
    WorkerHandle& worker = *next++;
    if (worker.stage == WorkerHandle::Stage::kStarting || worker.stage == WorkerHandle::Stage::kProbing)
      worker.unanswered += elapsed;
    if (const auto ending = worker.process ? worker.process->Ending() : std::nullopt) {
      End(worker, *ending);
    } else if (worker.unanswered > kStartTimeout) {
      End(worker, fmt::format("has not come up within {} s", kStartTimeout.count()));
    }
  }
}

}  // namespace moiety
