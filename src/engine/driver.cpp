#include "engine/driver.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/log.h"

namespace moiety {
namespace {

using namespace std::chrono_literals;
using State = Membership::State;

constexpr Seconds kTick = 10ms;
constexpr Seconds kFirstRestartDelay = 100ms;
constexpr Seconds kLongestRestartDelay = 30s;

std::string Describe(int rank, const Role& role) {
  if (!role.attends()) return fmt::format("rank {}: stage {}, experts only", rank, role.stage);
  return fmt::format("rank {}: stage {}, replica {}, slice {}", rank, role.stage, role.replica, role.slice);
}

}  // namespace

Driver::Driver(const Blueprint& blueprint, Mailbox& mailbox)
    : blueprint_(blueprint),
      mailbox_(mailbox),
      cluster_(blueprint),
      admission_(blueprint, cluster_),
      layout_(blueprint.layout),
      replicas_(blueprint.replicas) {
  if (blueprint.options.trace) trace_.emplace(*blueprint.options.trace);
}

void Driver::Run() {
  try {
    for (int rank = 0; rank < Count(blueprint_.roles); ++rank) {
      AddSeat(rank, blueprint_.roles[rank], rank < blueprint_.local_ranks);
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

void Driver::AddSeat(int rank, const Role& role, bool local) {
  seats_.resize(std::max(Count(seats_), rank + 1));
  seats_[rank] = {.info = {.rank = rank, .role = Published(role)}, .local = local};
  if (trace_) trace_->NameRank(rank, Describe(rank, role));
  if (local) cluster_.Spawn(rank);
}

bool Driver::GatherWorkers() {
  const auto all_are = [&](Worker::Stage stage) {
    return std::ranges::all_of(seats_, [&](const Seat& seat) {
      const Worker* worker = cluster_.At(seat.info.rank);
      return worker != nullptr && worker->stage == stage;
    });
  };
  const Seconds timeout(blueprint_.options.join_timeout);
  std::string missing = admission_.SeatFirstWorkers();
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
      Fail<RankError>("only {} within {:g} s (join_timeout){}{}", admission_.SeatFirstWorkers(),
                      timeout.count(), refusal.empty() ? "" : "; one other ", refusal);
    }
    if (!cluster_.TakeNews()) continue;
    if (!missing.empty()) missing = admission_.SeatFirstWorkers();
    if (all_are(Worker::Stage::kProbed)) return true;
    if (all_are(Worker::Stage::kOffered)) admission_.Probe(cluster_.Seated());
  }
  return false;
}

void Driver::Begin() {
  const EngineOptions& options = blueprint_.options;
  const std::vector<Worker*> workers = cluster_.Seated();
  const std::vector<Resources> resources = admission_.ResourcesOf(workers);
  Allotment allotment = Allot(blueprint_, resources);
  layout_.limits.pages = allotment.pages;
  max_model_len_ = allotment.max_model_len;
  const std::vector<std::vector<Unit>> units = allotment.placement.UnitsByRank(Count(workers));
  const Overlap overlap = options.overlap == "on"    ? Overlap::kOn
                          : options.overlap == "off" ? Overlap::kOff
                                                     : Overlap::kAuto;
  coordinator_ = std::make_unique<Coordinator>(
      CoordinatorConfig{.steps = {layout_, max_model_len_, blueprint_.config.end_tokens, overlap},
                        .custody = {layout_.stages, blueprint_.unit_bytes, options.expert_copies,
                                    options.num_redundant_experts},
                        .roles = blueprint_.roles,
                        .placement = std::move(allotment.placement),
                        .heartbeat_timeout = Seconds(options.heartbeat_timeout),
                        .recovery_timeout = Seconds(options.recovery_timeout),
                        .load_interval = options.eplb_interval,
                        .moves_experts = options.enable_eplb});
  for (int rank = 0; rank < Count(workers); ++rank) {
    first_load_bytes_ += blueprint_.BytesOf(blueprint_.roles[rank]).weights + blueprint_.BytesOf(units[rank]);
    SetUp(*workers[rank], resources[rank], allotment.expert_room[rank]);
  }
  cluster_.MakeNews();  // Workers beyond those that were needed may be waiting.
}

void Driver::SetUp(Worker& worker, const Resources& resources, std::int64_t expert_room) {
  const int rank = worker.rank.value_or(0);
  const Role role = coordinator_->seats()[rank].role;
  RankInfo& info = seats_[rank].info;
  info.host = worker.offer.host_name;
  info.pid = worker.offer.pid;
  info.threads = worker.probed.threads;
  info.kernels = worker.offer.kernels;
  info.speed = resources.speed;
  info.kv_cache_bytes = layout_.limits.pages * blueprint_.BytesOf(role).page;
  seats_[rank].room = expert_room;
  worker.stage = Worker::Stage::kSetUp;
  cluster_.Send(worker,
                Setup{rank, role, layout_, blueprint_.options.master_addr.value_or(""), trace_.has_value()});
  coordinator_->Arrive(rank, {.host = resources.host, .speed = resources.speed, .room = expert_room});
}

bool Driver::Turn() {
  Mailbox::Inbox inbox = mailbox_.TakeInbox();
  if (inbox.closing) return false;
  for (Sequence& sequence : inbox.added) coordinator_->Add(std::move(sequence));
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
      seats_[event.rank].next_delay = {};
      seats_[event.rank].info.expert_rows += result->expert_rows;
      if (trace_) trace_->Add(event.rank, result->id.number, result->intervals);
    }
    // The seat is vacant already if a dismissal is about to be sent.
    if (coordinator_->seats()[event.rank].state != State::kVacant)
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

void Driver::OnVacancy(int rank, const std::string& reason, bool is_error) {
  Seat& seat = seats_[rank];
  if (is_error) LogWarning(fmt::format("rank {} {}", rank, reason));
  if (!seat.local || !blueprint_.options.restart_workers) return;
  seat.restart_in = std::max(seat.next_delay, kFirstRestartDelay);
  seat.next_delay = std::min(2 * *seat.restart_in, kLongestRestartDelay);
}

void Driver::Tick(Seconds elapsed) {
  cluster_.Tick(elapsed);
  coordinator_->Tick(elapsed);
  for (Seat& seat : seats_) {
    const int rank = seat.info.rank;
    // A worker that has served for a while did not fail for the reason of the one before.
    if (coordinator_->IsUp(rank)) seat.next_delay = std::max(seat.next_delay - elapsed, Seconds(0));
    if (coordinator_->seats()[rank].retired) seat.restart_in.reset();
    if (!seat.restart_in || (*seat.restart_in -= elapsed) > 0s) continue;
    seat.restart_in.reset();
    if (cluster_.At(rank) == nullptr) cluster_.Spawn(rank);
  }
  started_ |= coordinator_->settled();
  Publish();
  if (resize_wait_) ContinueResize(elapsed);
}

void Driver::AdmitNewcomers() {
  for (auto next = cluster_.workers().begin(); next != cluster_.workers().end();) {
    Worker& worker = *next++;
    if (worker.stage == Worker::Stage::kOffered) {
      if (!worker.rank) cluster_.Seat(worker, SeatFor(worker.offer));
      admission_.Probe(std::array{&worker});
    }
    if (worker.stage != Worker::Stage::kProbed) continue;
    const Membership::Seat& seat = coordinator_->seats()[worker.rank.value_or(0)];
    const RoleBytes bytes = blueprint_.BytesOf(seat.role);
    const std::int64_t needed = bytes.weights + bytes.working + layout_.limits.pages * bytes.page;
    const Resources resources = admission_.ResourcesOf(std::array{&worker}).front();
    // A restarted worker inherits its room: what is free now includes what the others have been promised.
    std::int64_t room = resources.memory - needed;
    if (worker.process) room = seats_[worker.rank.value_or(0)].room.value_or(room);
    if (seat.retired) {
      cluster_.Dismiss(worker, {"is no longer needed", /*is_error=*/false});
    } else if (room < 0) {
      cluster_.End(worker, fmt::format("has {} of memory, but needs {} before any expert",
                                       FormatBytes(resources.memory), FormatBytes(needed)));
    } else {
      SetUp(worker, resources, room);
    }
  }
}

// A vacant seat that the worker can fill, one with attention first, and else a new one for experts.
int Driver::SeatFor(const Offer& offer) {
  std::vector<Role> roles;
  std::optional<int> best;
  for (const Seat& seat : seats_) {
    const int rank = seat.info.rank;
    const Membership::Seat& state = coordinator_->seats()[rank];
    if (!state.retired) roles.push_back(state.role);
    if (state.retired || seat.restart_in || cluster_.At(rank) != nullptr ||
        (offer.expert_only && state.role.attends()))
      continue;
    if (!best || (state.role.attends() && !coordinator_->seats()[*best].role.attends())) best = rank;
  }
  if (best) return *best;
  const Role role = blueprint_.NextExpertOnlyRole(roles);
  const int rank = coordinator_->OpenSeat(role);
  AddSeat(rank, role, /*local=*/false);
  return rank;
}

void Driver::BeginResize(int replicas) {
  try {
    blueprint_.CheckReplicas(replicas);
    if (std::ranges::any_of(coordinator_->seats(), &Membership::Seat::is_leaving))
      Fail<InvalidArgumentError>("ranks are still leaving after an earlier resize");
    if (!coordinator_->RetireReplicas(replicas)) {
      Fail<OutOfMemoryError>("the experts do not fit on the ranks of {} replicas", replicas);
    }
  } catch (const Error&) {
    return mailbox_.EndResize(std::current_exception());
  }
  for (; replicas_ < replicas; ++replicas_) {
    for (const Role& role : blueprint_.ReplicaRoles(replicas_)) {
      AddSeat(coordinator_->OpenSeat(role), role,
              /*local=*/blueprint_.local_ranks == Count(blueprint_.roles));
    }
  }
  replicas_ = replicas;
  resize_wait_ = 0s;
}

void Driver::ContinueResize(Seconds elapsed) {
  const auto is_missing = [](const Membership::Seat& seat) {
    return seat.is_missing() && seat.role.attends();
  };
  const Seconds waited =
      resize_wait_.value_or(0s) + (std::ranges::any_of(coordinator_->seats(), is_missing) ? elapsed : 0s);
  resize_wait_ = waited;
  const bool done = coordinator_->steady();
  if (!done && waited.count() <= blueprint_.options.join_timeout) return;
  resize_wait_.reset();
  mailbox_.EndResize(
      done ? nullptr
           : std::make_exception_ptr(RankError(fmt::format(
                 "not all ranks are up after {:g} s (join_timeout), and the engine goes on without them{}",
                 blueprint_.options.join_timeout, coordinator_->Faults()))));
}

void Driver::Publish() {
  Mailbox::Status status{
      .started = started_, .max_model_len = max_model_len_, .total_bytes = first_load_bytes_};
  for (const Seat& seat : seats_) {
    const int rank = seat.info.rank;
    const Membership::Seat& state = coordinator_->seats()[rank];
    if (state.retired && state.state == State::kVacant) continue;
    RankInfo& info = status.ranks.emplace_back(seat.info);
    info.state = coordinator_->IsUp(rank)        ? RankState::kUp
                 : state.state == State::kVacant ? RankState::kDown
                                                 : RankState::kLoading;
    info.weight_bytes = blueprint_.BytesOf(state.role).weights + coordinator_->ExpertBytes(rank);
    if (const Worker* worker = cluster_.At(rank)) status.loaded_bytes += worker->loaded_bytes;
  }
  if (started_) status.loaded_bytes = status.total_bytes;
  mailbox_.SetStatus(std::move(status));
}

}  // namespace moiety
