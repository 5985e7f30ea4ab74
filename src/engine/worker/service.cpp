#include "engine/worker/service.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <deque>
#include <thread>

#include "base/environment.h"
#include "base/host.h"
#include "base/log.h"
#include "base/topology.h"
#include "engine/control.h"
#include "engine/plan_delta.h"
#include "engine/worker/speed.h"
#include "engine/worker/worker.h"
#include "ops/cpu/cpu_device.h"
#include "ops/gpus.h"

namespace moiety {
namespace {

using namespace std::chrono_literals;

// The exception that unwinds the forming of an epoch once the coordinator has abandoned it.
struct Abandoned {};

// A worker's side of the control protocol in engine/messages.h: joining, heartbeats and the message loop.
class Service {
 public:
  explicit Service(const ServiceOptions& options)
      : options_(options),
        remote_(options.master_addr.has_value()),
        control_(options.endpoint, options.name) {}

  [[noreturn]] void Run();

 private:
  void CheckModel(const Welcome& welcome);
  Offer MakeOffer(const Welcome& welcome);
  Probed Prepare(const Probe& probe);
  [[noreturn]] void Work(const Setup& setup);
  // Reports on the load, if it has ended.
  void ReportLoad(Loader& loader);
  void Handle(Message message, Worker& worker, Loader& loader);

  // Moves a message from the socket to the queue. Returns whether there was one.
  bool Fetch(std::chrono::milliseconds timeout, int wake_fd = -1);
  template <class T>
  T Await();
  std::vector<std::string> AllGather(const std::vector<int>& members, const std::string& message);
  bool KeepsWaiting(int rank, std::chrono::milliseconds silence);
  void ReportCorruption(int sender);

  void SendHeartbeats(std::chrono::milliseconds interval);
  // Ends the process with no clean-up: nothing needs saving, and a stuck thread must not hold up the exit.
  [[noreturn]] void Exit(const Dismissal& dismissal) const;
  // Exits on a Dismissal, and restarts the process on a Rejoin. Returns for any other message.
  void ExitIfTold(const Message& message) const;

  const ServiceOptions& options_;
  bool remote_;
  ControlClient control_;
  std::deque<Message> queue_;
  PlanDelta received_plans_;
  std::atomic<std::uint32_t> epoch_{0};
  std::uint32_t abandoned_ = 0;  // The latest epoch that the coordinator has abandoned.

  ModelSource source_;
  ModelConfig config_;
  std::optional<Checkpoint>
      checkpoint_;  // Until the loader takes it, so that it loads the files that were offered.
  std::unique_ptr<ThreadPool> pool_;
  std::unique_ptr<Device> device_;
  Loader::Result pending_load_;  // The last load, until its LoadVerdict comes.
  bool has_loaded_ = false;

  // The progress that the heartbeat thread reports.
  std::atomic<const ThreadPool*> running_pool_{nullptr};
  std::atomic<const Accelerator*> running_gpu_{nullptr};
  std::atomic<std::int64_t> loaded_bytes_{0};
  std::atomic<std::int64_t> cached_bytes_{0};
  std::atomic<std::uint64_t> waits_{0};
  std::atomic<int> awaited_rank_{-1};
  std::atomic<int> silence_ms_{0};
  std::atomic<bool> failed_{false};
};

void Service::Exit(const Dismissal& dismissal) const {
  static std::atomic_flag said;
  if (said.test_and_set()) pause();
  if (!failed_ && dismissal.is_error)
    std::fprintf(stderr, "error: this worker %s\n", dismissal.reason.c_str());
  if (remote_ && !dismissal.is_error) LogInfo("this worker " + dismissal.reason);
  std::_Exit(failed_ || dismissal.is_error ? 1 : 0);
}

void Service::ExitIfTold(const Message& message) const {
  if (const auto* dismissal = std::get_if<Dismissal>(&message)) Exit(*dismissal);
  if (!std::holds_alternative<Rejoin>(message)) return;
  close_range(STDERR_FILENO + 1, ~0U, CLOSE_RANGE_CLOEXEC);
  execv("/proc/self/exe", options_.arguments);
  Exit({"cannot start afresh: " + SystemMessage(errno)});
}

bool Service::Fetch(std::chrono::milliseconds timeout, int wake_fd) {
  std::optional<Message> message = control_.Receive(timeout, wake_fd);
  if (!message) return false;
  ExitIfTold(*message);
  if (const auto* abandon = std::get_if<Abandon>(&*message)) abandoned_ = abandon->epoch;
  queue_.push_back(std::move(*message));
  return true;
}

// Waits for the next message, which must be a T. Exits if the coordinator goes away first.
template <class T>
T Service::Await() {
  while (queue_.empty()) {
    if (!Fetch(100ms) && control_.Closed() && !Fetch(0ms)) Exit({"has lost the coordinator"});
  }
  if (!std::holds_alternative<T>(queue_.front())) Fail("the coordinator is out of step");
  T message = std::get<T>(std::move(queue_.front()));
  queue_.pop_front();
  return message;
}

// Runs on its own thread and connection, so that neither a long step nor a long load delays a heartbeat.
void Service::SendHeartbeats(std::chrono::milliseconds interval) {
  try {
    ControlClient control(options_.endpoint, options_.name + std::string(kHeartbeatSuffix));
    control.AwaitConnection(10s);
    for (bool closed = false; !closed;) {
      const ThreadPool* pool = running_pool_;
      const Accelerator* gpu = running_gpu_;
      const std::uint64_t tasks =
          (pool != nullptr ? pool->progress() : 0) + (gpu != nullptr ? gpu->progress() : 0);
      control.Send(
          Heartbeat{loaded_bytes_, tasks, waits_, epoch_, awaited_rank_, silence_ms_, cached_bytes_});
      closed = control.Closed();
      if (const auto message = control.Receive(interval)) ExitIfTold(*message);
    }
  } catch (const std::exception& error) {
    LogWarning(error.what());
  }
  Exit({"has lost the coordinator"});
}

void Service::Run() {
  control_.AwaitConnection(std::chrono::duration<double>(options_.join_timeout));
  control_.Send(Hello{MOIETY_VERSION});
  const auto welcome = Await<Welcome>();
  std::thread(&Service::SendHeartbeats, this, std::chrono::milliseconds(welcome.heartbeat_ms)).detach();
  try {
    CheckModel(welcome);
    control_.Send(MakeOffer(welcome));
    control_.Send(Prepare(Await<Probe>()));
    auto setup = Await<Setup>();
    // The coordinator may know itself only as 0.0.0.0.
    setup.meeting_host = options_.master_addr.value_or(setup.meeting_host);
    Work(setup);
  } catch (const std::exception& error) {
    // The coordinator ends this process. Exiting now could get the exit noticed before its reason.
    if (remote_) std::fprintf(stderr, "error: %s\n", error.what());
    failed_ = true;
    control_.Send(Failure::From(error));
  }
  for (;;) Fetch(1s);
}

void Service::CheckModel(const Welcome& welcome) {
  source_ = welcome.source;
  if (options_.model) source_.path = *options_.model;
  if (std::error_code ignored; !options_.model && !std::filesystem::exists(source_.path, ignored)) {
    Fail<CheckpointError>(
        "the coordinator's model is in {}, which {} lacks: tell the worker where its copy is", source_.path,
        HostName());
  }
  welcome.fingerprint.CheckConfig(source_.path);
  config_ = source_.ReadConfig();
  welcome.fingerprint.CheckTensors(checkpoint_.emplace(source_.Open(config_)));
}

Offer Service::MakeOffer(const Welcome& welcome) {
  return {.host_name = HostName(),
          .host = HostIdentity(),
          .machine = KernelIdentity() + HostName(),
          .cores = Topology().Cores(),
          .pid = getpid(),
          .launcher_rank = options_.launcher_rank,
          .expert_only = options_.expert_only,
          .kernels = std::string(cpu::Name(cpu::ChooseIsa())),
          .free_memory = AvailableMemory(),
          .memory_limit = options_.memory_limit,
          .build = welcome.wants_identities ? BuildIdentity() : 0,
          .model = source_.path,
          .checkpoint = welcome.wants_identities ? checkpoint_.value().Identity() : 0};
}

Probed Service::Prepare(const Probe& probe) {
  const Topology topology;
  const Affinity affinity = topology.Spread(probe.cores.parts).at(probe.cores.part);
  // Pins before the threads start and the weights are touched, so that both land on the rank's NUMA nodes.
  if (!topology.Pin(affinity)) LogWarning("a worker could not be pinned to its NUMA node");
  const std::optional<int> quota = CpuQuota();
  const int cores =
      quota ? std::clamp(*quota / probe.cores.parts, 1, affinity.threads()) : affinity.threads();
  const bool owns_cores = probe.owns_cores && !IsTurnedOff("MOIETY_PIN_THREADS");
  pool_ = std::make_unique<ThreadPool>(options_.threads.value_or(probe.threads.value_or(cores)),
                                       owns_cores ? affinity.cores : std::vector<Core>());
  running_pool_ = pool_.get();
  Probed probed{pool_->threads()};
  if (probe.local_gpu_index) {
    std::unique_ptr<Accelerator> gpu =
        OpenGpu(*probe.local_gpu_index % CountGpus(), source_.weights.precision);
    probed.gpu = gpu->identity();
    probed.free_gpu_memory = gpu->FreeMemory();
    running_gpu_ = gpu.get();
    device_ = std::move(gpu);
  } else {
    device_ = std::make_unique<cpu::CpuDevice>(*pool_, source_.weights.precision, cpu::ChooseIsa());
    if (probe.measures_speed) probed.speed = MeasureSpeed(*device_);
  }
  probed.kernels = device_->kernels();
  return probed;
}

void Service::Work(const Setup& setup) {
  if (remote_) LogInfo(fmt::format("joined as rank {}, with {} threads", setup.rank, pool_->threads()));
  const Worker::Contact contact{std::bind_front(&Service::AllGather, this),
                                std::bind_front(&Service::KeepsWaiting, this),
                                std::bind_front(&Service::ReportCorruption, this)};
  // The worker and the loader are never destroyed: a failure's report must not wait for a load to end.
  auto& worker = *new Worker(config_, source_, setup, *device_, *pool_, contact);
  auto& loader =
      *new Loader(source_, config_, std::move(checkpoint_.value()), *device_, loaded_bytes_, cached_bytes_);
  for (;;) {
    if (queue_.empty()) Fetch(1s, loader.wake_fd());
    ReportLoad(loader);
    if (queue_.empty()) continue;
    Message message = std::move(queue_.front());
    queue_.pop_front();
    Handle(std::move(message), worker, loader);
  }
}

void Service::ReportLoad(Loader& loader) {
  try {
    std::optional<Loader::Result> loaded = loader.Take();
    if (!loaded) return;
    pending_load_ = std::move(*loaded);
  } catch (const std::exception& error) {
    if (!has_loaded_) throw;
    return control_.Send(LoadFailed{Failure::From(error).message});
  }
  has_loaded_ = true;
  control_.Send(std::move(pending_load_.report));
}

void Service::Handle(Message message, Worker& worker, Loader& loader) {
  if (auto* plan = std::get_if<StepPlan>(&message)) {
    received_plans_.Restore(*plan);
    if (plan->id.epoch == epoch_ && epoch_ > abandoned_) control_.Send(worker.Run(*plan));
  } else if (const auto* read = std::get_if<ReadCache>(&message)) {
    control_.Send(worker.Run(*read));
  } else if (const auto* write = std::get_if<WriteCache>(&message)) {
    control_.Send(worker.Run(*write));
  } else if (auto* routes = std::get_if<Routes>(&message)) {
    worker.SetRoutes(std::move(*routes));
  } else if (auto* load = std::get_if<Load>(&message)) {
    loader.Start(worker.JobFor(std::move(*load)));
  } else if (const auto* verdict = std::get_if<LoadVerdict>(&message)) {
    Loader::Result loaded = std::exchange(pending_load_, {});
    if (verdict->accepted) worker.Add(std::move(loaded));
  } else if (std::holds_alternative<Abandon>(message)) {
    worker.Disconnect();
  } else if (const auto* form = std::get_if<Form>(&message)) {
    epoch_ = form->epoch;
    try {
      worker.Connect(*form);
      control_.Send(Formed{epoch_});
    } catch (const Abandoned&) {
      worker.Disconnect();
    } catch (const HandshakeError& error) {
      worker.Disconnect();
      control_.Send(Broken{epoch_, error.rank, error.reason});
    }
  }
}

std::vector<std::string> Service::AllGather(const std::vector<int>& members, const std::string& message) {
  control_.Send(Gather{epoch_, members, {message}});
  for (; epoch_ > abandoned_; ++waits_) {
    awaited_rank_ = -1;
    auto* answer = Fetch(50ms) ? std::get_if<Gather>(&queue_.back()) : nullptr;
    if (answer == nullptr || answer->epoch != epoch_) continue;
    std::vector<std::string> messages = std::move(answer->messages);
    queue_.pop_back();
    return messages;
  }
  throw Abandoned();
}

bool Service::KeepsWaiting(int rank, std::chrono::milliseconds silence) {
  awaited_rank_ = rank;
  silence_ms_ = static_cast<int>(silence.count());
  ++waits_;
  while (Fetch(0ms)) {
  }
  return epoch_ > abandoned_;
}

// The rank must not leave the step before the epoch has ended. Its peers would report it lost, and their
// reports could reach the coordinator first.
void Service::ReportCorruption(int sender) {
  control_.Send(Corrupted{epoch_, sender});
  for (awaited_rank_ = -1; epoch_ > abandoned_; ++waits_) Fetch(50ms);
}

}  // namespace

void Serve(const ServiceOptions& options) { Service(options).Run(); }

}  // namespace moiety
