#include "engine/driver.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace moiety {
namespace {

using namespace std::chrono_literals;
using State = Membership::State;

constexpr Seconds kTick = 10ms;

}  // namespace

Driver::Driver(const ParallelPlan& plan, Mailbox& mailbox)
    : plan_(plan),
      mailbox_(mailbox),
      cluster_(plan),
      probe_(plan, cluster_),
      layout_(plan.layout),
      replicas_(plan.replicas) {
  if (plan.options.trace) trace_.emplace(*plan.options.trace);
}

void Driver::Run() {
  try {
    for (int rank = 0; rank < Count(plan_.roles); ++rank) {
      AddSlot(rank, plan_.roles[rank], rank < plan_.local_ranks);
    }
    if (!GatherWorkers()) return;
    Begin();
    while (Turn()) {
    }
  } catch (const std::exception& error) {
    cluster_.DismissAll({fmt::format("is dismissed, since the engine has failed: {}", error.what())});
    throw;
  }
}

// Time in which this thread did not run (Ctrl-Z, a paused machine) is not the workers' silence.
std::optional<Seconds> Driver::Elapsed() {
  const Deadline now = Clock::now();
  if (now - last_tick_ < kTick) return std::nullopt;
  return std::min<Seconds>(now - std::exchange(last_tick_, now), 3 * kTick);
}

bool Driver::GatherWorkers() {
  const auto all_are = [&](Worker::Stage stage) {
    return std::ranges::all_of(slots_, [&](const RankSlot& slot) {
      const Worker* worker = cluster_.At(slot.info.rank);
      return worker != nullptr && worker->stage == stage;
    });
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
    if (!cluster_.TakeNews()) continue;
    if (!missing.empty()) missing = probe_.AssignFirstWorkers();
    if (all_are(Worker::Stage::kProbed)) return true;
    if (all_are(Worker::Stage::kOffered))
      probe_.Probe(cluster_.Assigned(), [&](int rank) { return plan_.roles[rank]; });
  }
  return false;
}

void Driver::Begin() {
  const EngineOptions& options = plan_.options;
  const std::vector<Worker*> workers = cluster_.Assigned();
  const std::vector<Resources> resources = probe_.ResourcesOf(workers);
  MemoryPlan memory_plan = PlanMemory(plan_, resources);
  layout_.limits.pages = memory_plan.pages;
  max_model_len_ = memory_plan.max_model_len;
  const std::vector<std::vector<ExpertShard>> shards = memory_plan.placement.ShardsByRank(Count(workers));
  const Overlap overlap = options.overlap == "on"    ? Overlap::kOn
                          : options.overlap == "off" ? Overlap::kOff
                                                     : Overlap::kAuto;
  const PrefixCaching prefix_caching = !options.enable_prefix_caching   ? PrefixCaching::kNothing
                                       : plan_.config.has_prompt_form() ? PrefixCaching::kPrompts
                                                                        : PrefixCaching::kEverything;
  coordinator_ = std::make_unique<Coordinator>(CoordinatorConfig{
      .steps = {layout_, max_model_len_, plan_.config.end_tokens, overlap, prefix_caching},
      .experts = {layout_.stages, plan_.shard_bytes, options.expert_copies, options.num_redundant_experts},
      .roles = plan_.roles,
      .placement = std::move(memory_plan.placement),
      .heartbeat_timeout = Seconds(options.heartbeat_timeout),
      .recovery_timeout = Seconds(options.recovery_timeout),
      .load_interval = options.eplb_interval,
      .moves_experts = options.enable_eplb});
  for (int rank = 0; rank < Count(workers); ++rank) {
    first_load_bytes_ += plan_.BytesOf(plan_.roles[rank]).weights + plan_.BytesOf(shards[rank]);
    SetUp(*workers[rank], resources[rank], memory_plan.expert_room[rank]);
  }
  cluster_.MakeNews();  // Workers beyond those that were needed may be waiting.
}

void Driver::SetUp(Worker& worker, const Resources& resources, std::int64_t expert_room) {
  const int rank = worker.rank.value_or(0);
  const Role role = coordinator_->slots()[rank].role;
  RankInfo& info = slots_[rank].info;
  info.host = worker.offer.host_name;
  info.pid = worker.offer.pid;
  info.threads = worker.probed.threads;
  info.kernels = worker.probed.kernels;
  info.speed = resources.speed;
  info.kv_cache_bytes = layout_.limits.pages * plan_.BytesOf(role).page;
  slots_[rank].room = expert_room;
  slots_[rank].vacant_for = {};
  slots_[rank].has_called_spare = false;
  worker.stage = Worker::Stage::kSetUp;
  cluster_.Send(worker,
                Setup{rank, role, layout_, plan_.options.master_addr.value_or(""), trace_.has_value()});
  coordinator_->Arrive(rank, {.eligible = plan_.HoldsExperts(role),
                              .host = resources.host,
                              .speed = resources.speed,
                              .room = expert_room});
}

bool Driver::Turn() {
  Mailbox::Inbox inbox = mailbox_.TakeInbox();
  if (inbox.closing) return false;
  for (Sequence& sequence : inbox.added) coordinator_->Add(std::move(sequence));
  for (auto& [id, allowed] : inbox.masks) coordinator_->Allow(id, std::move(allowed));
  for (const RequestId id : inbox.cancelled) coordinator_->Cancel(id);
  if (inbox.replicas) BeginResize(*inbox.replicas);
  if (const std::optional<Seconds> elapsed = Elapsed()) Tick(*elapsed);
  // The next step leaves before any caller is woken.
  for (Coordinator::Command& command : coordinator_->TakeCommands()) Carry(std::move(command));
  std::vector<Output> outputs = coordinator_->TakeOutputs();
  if (std::ranges::any_of(outputs, &Output::finished)) Publish();  // Its caller may look at the ranks next.
  mailbox_.Deliver(std::move(outputs), coordinator_->stats());
  if (started_ && cluster_.TakeNews()) AdmitNewcomers();
  if (std::optional<Cluster::Event> event = cluster_.Poll(mailbox_.wake_fd())) Handle(std::move(*event));
  return true;
}

void Driver::Handle(Cluster::Event event) {
  if (event.message) {
    if (const auto* result = std::get_if<StepResult>(&*event.message)) {
      slots_[event.rank].next_delay = {};
      slots_[event.rank].info.expert_rows += result->expert_rows;
      if (trace_) trace_->Add(event.rank, result->id.number, result->intervals);
    }
    // The slot is vacant already if a dismissal is about to be sent.
    if (coordinator_->slots()[event.rank].state != State::kVacant)
      coordinator_->Receive(event.rank, std::move(*event.message));
    return;
  }
  if (!started_ && event.failure) event.failure->Throw(fmt::format("rank {}", event.rank));
  if (!started_) Fail<RankError>("rank {} {}", event.rank, event.reason);
  OnVacancy(event.rank, event.reason, /*is_error=*/true);
  coordinator_->Lose(event.rank, event.reason);
}

void Driver::Carry(Coordinator::Command command) {
  Worker* worker = cluster_.At(command.rank);
  if (worker == nullptr) return;
  const auto* dismissal = std::get_if<Dismissal>(&command.message);
  if (dismissal == nullptr) return cluster_.Send(*worker, command.message);
  const std::string reason = fmt::format("({}) {}", worker->Describe(), dismissal->reason);
  if (!started_) Fail<RankError>("rank {} {}", command.rank, reason);
  cluster_.Dismiss(*worker, *dismissal);
  OnVacancy(command.rank, reason, dismissal->is_error);
}

void Driver::Tick(Seconds elapsed) {
  cluster_.Tick(elapsed);
  coordinator_->Tick(elapsed);
  started_ |= coordinator_->settled();
  for (RankSlot& slot : slots_) Tend(slot, elapsed);
  Publish();
  if (resize_wait_) ContinueResize(elapsed);
}

void Driver::Publish() {
  Mailbox::Status status{
      .started = started_, .max_model_len = max_model_len_, .total_bytes = first_load_bytes_};
  for (const RankSlot& slot : slots_) {
    const int rank = slot.info.rank;
    const Membership::RankSlot& state = coordinator_->slots()[rank];
    if (state.retired && state.state == State::kVacant) continue;
    RankInfo& info = status.ranks.emplace_back(slot.info);
    info.state = coordinator_->IsUp(rank)        ? RankState::kUp
                 : state.state == State::kVacant ? RankState::kDown
                                                 : RankState::kLoading;
    info.weight_bytes = plan_.BytesOf(state.role).weights + coordinator_->ExpertBytes(rank);
    if (const Worker* worker = cluster_.At(rank)) status.loaded_bytes += worker->loaded_bytes;
  }
  if (started_) status.loaded_bytes = status.total_bytes;
  status.health = {coordinator_->can_serve(), coordinator_->uncovered_experts(), failures_};
  const LoadCounter& load = coordinator_->expert_load();
  if (std::exchange(published_reports_, load.reports()) != load.reports())
    mailbox_.SetExpertLoad(load.totals());
  mailbox_.SetStatus(std::move(status));
}

}  // namespace moiety
