#include "engine/driver.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/log.h"
#include "engine/cache_keys.h"

namespace moiety {
namespace {

using namespace std::chrono_literals;

constexpr Seconds kTick = 10ms;
constexpr int kKeptFailures = 20;
constexpr auto kLastSavesTimeout = 5s;
// The fewest rows for each expert in a prefill chunk. With fewer, it takes longer to read than to compute.
constexpr int kLeastRowsPerExpert = 4;

std::string Describe(int rank, const Role& role) {
  if (!role.attends()) return fmt::format("rank {}: stage {}, experts only", rank, role.stage);
  return fmt::format("rank {}: stage {}, replica {}, slice {}", rank, role.stage, role.replica, role.slice);
}

WorkerInfo::Kind KindOf(const WorkerHandle& worker) {
  if (worker.process) return WorkerInfo::Kind::kLocal;
  return worker.offer.expert_only ? WorkerInfo::Kind::kExpertOnly : WorkerInfo::Kind::kRemote;
}

ChunkPolicy::Config ChunkPolicyFor(const ParallelPlan& plan) {
  const RouterConfig& router = plan.config.moe.router;
  // On demand, each chunk reads the experts from disk again.
  const double usual = plan.options.expert_memory_bytes ? 0 : kDefaultPrefillStepSeconds;
  // A stream waits for every stage in turn.
  return {Seconds(plan.options.prefill_step_seconds.value_or(usual) / Count(plan.layout.stages)),
          CeilDiv(kLeastRowsPerExpert * router.experts, router.top_k)};
}

CoordinatorConfig CoordinatorConfigFor(const ParallelPlan& plan, const Layout& layout,
                                       const MemoryPlan& memory, KvTransferConfig transfers) {
  const EngineOptions& options = plan.options;
  // Each half of a step would read its experts from disk by itself.
  const Overlap overlap = options.overlap == "on"                                   ? Overlap::kOn
                          : options.overlap == "off" || options.expert_memory_bytes ? Overlap::kOff
                                                                                    : Overlap::kAuto;
  const PrefixCaching prefix_caching = !options.enable_prefix_caching  ? PrefixCaching::kNothing
                                       : plan.config.has_prompt_form() ? PrefixCaching::kPrompts
                                                                       : PrefixCaching::kEverything;
  SupervisorConfig supervisor = SupervisorConfig::For(options);
  supervisor.extra_role = std::bind_front(&ParallelPlan::NextExpertOnlyRole, &plan);
  return {.steps = {layout, memory.max_model_len, plan.config.end_tokens, overlap, prefix_caching,
                    plan.config.lookback(), plan.draft_method, options.speculative_config.adaptive,
                    std::move(transfers), ChunkPolicyFor(plan), plan.config.vocab_size},
          .experts = {layout.stages, plan.shard_bytes, options.expert_copies, options.num_redundant_experts},
          .supervisor = std::move(supervisor),
          .roles = plan.roles,
          .local_ranks = plan.local_ranks,
          .placement = memory.placement,
          .heartbeat_timeout = Seconds(options.heartbeat_timeout),
          .recovery_timeout = Seconds(options.recovery_timeout),
          .resize_timeout = Seconds(options.join_timeout),
          .load_interval = options.eplb_interval,
          .moves_experts = options.enable_eplb};
}

}  // namespace

Driver::Driver(ParallelPlan plan, Mailbox& mailbox)
    : plan_(std::move(plan)), mailbox_(mailbox), cluster_(plan_), probe_(plan_, cluster_) {
  if (plan_.options.trace) trace_.emplace(*plan_.options.trace);
}

void Driver::Run() {
  try {
    for (int rank = 0; rank < plan_.local_ranks; ++rank) cluster_.Spawn(rank);
    if (!GatherWorkers()) return;
    StartCoordinator();
    while (RunOnce()) {
    }
    FinishSaves();
  } catch (const std::exception& error) {
    cluster_.DismissAll({fmt::format("is dismissed, since the engine has failed: {}", error.what())});
    throw;
  }
}

// Time in which this thread did not run (Ctrl-Z, a paused machine) must not count as the workers' silence.
std::optional<Seconds> Driver::Elapsed() {
  const Deadline now = Clock::now();
  if (now - last_tick_ < kTick) return std::nullopt;
  return std::min<Seconds>(now - std::exchange(last_tick_, now), 3 * kTick);
}

bool Driver::GatherWorkers() {
  const auto all_are = [&](WorkerHandle::Stage stage) {
    return std::ranges::count(cluster_.Assigned(), stage, &WorkerHandle::stage) == Count(plan_.roles);
  };
  const Seconds timeout(plan_.options.join_timeout);
  std::string missing = probe_.AssignFirstWorkers();
  if (!missing.empty())
    LogInfo(fmt::format("waiting up to {:g} s for workers: {}", timeout.count(), missing));
  for (Seconds waited{0}; !mailbox_.closing();) {
    if (std::optional<Cluster::Event> event = cluster_.Poll(-1)) Handle(std::move(*event));
    if (const std::optional<Seconds> elapsed = Elapsed()) {
      cluster_.Tick(*elapsed);
      waited += *elapsed;
    }
    if (!missing.empty() && waited > timeout) {
      const std::string& refusal = cluster_.last_refusal();
      Fail<RankError>("only {} within {:g} s (join_timeout){}{}", probe_.AssignFirstWorkers(),
                      timeout.count(), refusal.empty() ? "" : "; one other ", refusal);
    }
    if (!cluster_.TakeHandshakeProgress()) continue;
    if (!missing.empty()) missing = probe_.AssignFirstWorkers();
    if (all_are(WorkerHandle::Stage::kProbed)) return true;
    if (all_are(WorkerHandle::Stage::kOffered))
      probe_.Probe(cluster_.Assigned(), [&](int rank) { return plan_.roles[rank]; });
  }
  return false;
}

void Driver::StartCoordinator() {
  const std::vector<WorkerHandle*> workers = cluster_.Assigned();
  const std::vector<Resources> resources = probe_.ResourcesOf(workers);
  const MemoryPlan memory = FitToMemory(plan_, resources);
  layout_ = plan_.layout;
  layout_.cache.blocks = memory.blocks;
  max_model_len_ = memory.max_model_len;
  coordinator_ =
      std::make_unique<Coordinator>(CoordinatorConfigFor(plan_, layout_, memory, OpenKvFolder(workers)));
  const std::vector<std::vector<ExpertShard>> shards = memory.placement.ShardsByRank(Count(workers));
  for (int rank = 0; rank < Count(workers); ++rank) {
    first_load_bytes_ += plan_.BytesOf(plan_.roles[rank]).weights +
                         (plan_.source.expert_memory ? 0 : plan_.BytesOf(shards[rank]));
    SetUp(*workers[rank], resources[rank], memory.expert_room[rank]);  // PlanMemory has checked the room.
  }
  cluster_.MarkHandshakeProgress();  // Workers beyond those that were needed may be waiting.
}

KvTransferConfig Driver::OpenKvFolder(std::span<WorkerHandle* const> workers) {
  const EngineOptions& options = plan_.options;
  if (!options.kv_cache_dir) return {};
  std::set<std::string> kernels;
  for (const WorkerHandle* worker : workers) {
    kernels.insert(worker->probed.kernels);
    builds_.insert(worker->offer.build);
    checkpoints_.insert(worker->offer.checkpoint);
  }
  KvTransferConfig config{
      &kv_folder_.emplace(plan_.kv_cache_dir, options.kv_cache_dir_bytes,
                          [&mailbox = mailbox_] { mailbox.Wake(); }),
      fmt::format("{} {} {} {} ", checkpoints_, builds_, kernels, options.allow_mixed_isa) +
          KvCacheTerms(plan_.source, layout_)};
  for (const Role& role : layout_.ReplicaRoles(0)) config.block_bytes.push_back(plan_.BytesOf(role).block);
  return config;
}

void Driver::GuardKvFolder(int rank, const Offer& offer) {
  // Unless experts are loaded on demand, the ledger checks all of another copy's weights.
  const bool is_unchecked = plan_.source.expert_memory && !checkpoints_.contains(offer.checkpoint);
  if (builds_.contains(offer.build) && !is_unchecked) return;
  LogWarning(fmt::format("rank {} has another {} than the first workers, so no more pages go to kv_cache_dir",
                         rank, is_unchecked ? "copy of the checkpoint" : "build"));
  coordinator_->StopSaving();
}

void Driver::FinishSaves() {
  for (const Deadline end = Clock::now() + kLastSavesTimeout;
       coordinator_->is_saving() && Clock::now() < end;) {
    for (Coordinator::Command& command : coordinator_->TakeTransfers()) Execute(std::move(command));
    if (const std::optional<Seconds> elapsed = Elapsed()) cluster_.Tick(*elapsed);
    std::optional<Cluster::Event> event = cluster_.Poll(-1);
    if (event && (!event->message || std::holds_alternative<CacheRead>(*event->message)))
      Handle(std::move(*event));
  }
}

bool Driver::RunOnce() {
  Mailbox::Inbox inbox = mailbox_.TakeInbox();
  if (inbox.closing) return false;
  for (Sequence& sequence : inbox.added) coordinator_->Add(std::move(sequence));
  for (auto& [id, allowance] : inbox.allowances) coordinator_->Allow(id, std::move(allowance));
  for (const RequestId id : inbox.cancelled) coordinator_->Cancel(id);
  if (inbox.replicas) coordinator_->Resize(*inbox.replicas);
  if (const std::optional<Seconds> elapsed = Elapsed()) Tick(*elapsed);
  // The next step is sent before any caller is woken.
  for (Coordinator::Command& command : coordinator_->TakeCommands()) Execute(std::move(command));
  std::vector<Output> outputs = coordinator_->TakeOutputs();
  // The caller of a finished request may look at the ranks next.
  if (std::ranges::any_of(outputs, &Output::finished)) PublishStatus();
  EngineStats stats = coordinator_->stats();
  if (kv_folder_) kv_folder_->AddTo(stats);
  mailbox_.Deliver(std::move(outputs), stats);
  if (coordinator_->started() && cluster_.TakeHandshakeProgress()) AdvanceNewcomers();
  if (std::optional<Cluster::Event> event = cluster_.Poll(mailbox_.wake_fd())) Handle(std::move(*event));
  return true;
}

void Driver::Handle(Cluster::Event event) {
  if (!event.message) {
    const bool started = coordinator_ && coordinator_->started();
    if (!started && event.failure) event.failure->Throw(fmt::format("rank {}", event.rank));
    ReportFailure(event.rank, event.reason);
    coordinator_->Lose(event.rank, event.reason);
  } else if (coordinator_) {
    if (const auto* result = std::get_if<StepResult>(&*event.message); result != nullptr && trace_)
      trace_->Add(event.rank, result->id.number, result->intervals);
    coordinator_->Receive(event.rank, std::move(*event.message));
  }
}

void Driver::Execute(Coordinator::Command command) {
  if (const auto* fault = std::get_if<Coordinator::ReportFault>(&command.action))
    return ReportFailure(command.rank, fault->reason);
  auto* message = std::get_if<Message>(&command.action);
  if (message == nullptr) return cluster_.Spawn(command.rank);
  WorkerHandle* worker = cluster_.At(command.rank);
  if (worker == nullptr) return;
  if (const auto* dismissal = std::get_if<Dismissal>(message)) {
    if (dismissal->is_error)
      ReportFailure(command.rank, fmt::format("({}) {}", worker->Describe(), dismissal->reason));
    cluster_.Dismiss(*worker, *message);
  } else if (std::holds_alternative<Rejoin>(*message)) {
    LogInfo(fmt::format("rank {} ({}) is reassigned to a vacant attention rank", command.rank,
                        worker->Describe()));
    cluster_.Dismiss(*worker, *message);
  } else {
    if (auto* plan = std::get_if<StepPlan>(message)) worker->sent_plans.Shorten(*plan);
    cluster_.Send(*worker, *message);
  }
}

void Driver::Tick(Seconds elapsed) {
  cluster_.Tick(elapsed);
  coordinator_->Tick(elapsed);
  PublishStatus();
  if (std::optional<std::exception_ptr> result = coordinator_->TakeResizeResult())
    mailbox_.EndResize(std::move(*result));
}

void Driver::AdvanceNewcomers() {
  const std::vector<RankSlot>& slots = coordinator_->slots();
  for (auto next = cluster_.workers().begin(); next != cluster_.workers().end();) {
    WorkerHandle& worker = *next++;
    if (worker.stage == WorkerHandle::Stage::kOffered) {
      if (!worker.rank) cluster_.Assign(worker, coordinator_->Join(KindOf(worker)));
      probe_.Probe(std::array{&worker}, [&](int rank) { return slots[rank].role; });
    } else if (worker.stage == WorkerHandle::Stage::kProbed) {
      const Resources resources = probe_.ResourcesOf(std::array{&worker}).front();
      const WorkerProbe::Room room = probe_.RoomOf(worker, resources, slots, layout_.cache.blocks);
      if (!SetUp(worker, resources, room.expert_bytes)) cluster_.End(worker, room.shortfall);
    }
  }
}

bool Driver::SetUp(WorkerHandle& worker, const Resources& resources, std::int64_t expert_room) {
  const int rank = worker.rank.value_or(0);
  const Role role = coordinator_->slots()[rank].role;
  const WorkerInfo info{.kind = KindOf(worker),
                        .capacity = {plan_.HoldsExperts(role), resources.host, resources.speed, expert_room},
                        .host_name = worker.offer.host_name,
                        .pid = worker.offer.pid,
                        .threads = worker.probed.threads,
                        .kernels = worker.probed.kernels};
  if (!coordinator_->Arrive(rank, info)) return false;
  if (kv_folder_) GuardKvFolder(rank, worker.offer);
  if (trace_) trace_->NameRank(rank, Describe(rank, role));
  worker.stage = WorkerHandle::Stage::kSetUp;
  cluster_.Send(worker,
                Setup{rank, role, layout_, plan_.options.master_addr.value_or(""), trace_.has_value()});
  return true;
}

void Driver::ReportFailure(int rank, const std::string& reason) {
  if (!coordinator_ || !coordinator_->started()) Fail<RankError>("rank {} {}", rank, reason);
  LogWarning(fmt::format("rank {} {}", rank, reason));
  if (Count(failures_) == kKeptFailures) failures_.erase(failures_.begin());
  failures_.push_back({std::chrono::system_clock::now(), rank, reason});
}

void Driver::PublishStatus() {
  Mailbox::Status status{
      .started = coordinator_->started(), .max_model_len = max_model_len_, .total_bytes = first_load_bytes_};
  for (int rank = 0; rank < Count(coordinator_->slots()); ++rank) {
    const RankSlot& slot = coordinator_->slots()[rank];
    if (slot.retired && !slot.is_leaving()) continue;
    const WorkerInfo worker = slot.worker.value_or(WorkerInfo());
    const RoleBytes bytes = plan_.BytesOf(slot.role);
    status.ranks.push_back(
        {.rank = rank,
         .role = Published(slot.role),
         .host = worker.host_name,
         .pid = worker.pid,
         .state = slot.state == RankSlot::State::kUp ? RankState::kUp
                  : slot.has_arrived()               ? RankState::kLoading
                                                     : RankState::kDown,
         .threads = worker.threads,
         .kernels = worker.kernels,
         .speed = worker.capacity.speed,
         .weight_bytes = bytes.weights + plan_.ResidentBytes(coordinator_->ExpertBytes(rank)),
         .kv_cache_bytes = slot.worker ? layout_.cache.blocks * bytes.block : 0,
         .expert_rows = slot.expert_rows});
    status.loaded_bytes += slot.loaded_bytes;
  }
  if (status.started) status.loaded_bytes = status.total_bytes;
  status.health = {coordinator_->can_serve(), coordinator_->uncovered_experts(), failures_};
  const LoadCounter& load = coordinator_->expert_load();
  if (std::exchange(published_reports_, load.reports()) != load.reports())
    mailbox_.SetExpertLoad(load.totals());
  mailbox_.SetStatus(std::move(status));
}

}  // namespace moiety
