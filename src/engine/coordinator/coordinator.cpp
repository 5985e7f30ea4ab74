#include "engine/coordinator/coordinator.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/error.h"

namespace moiety {

// The time between the ranks' reports of expert load: short enough for a live view.
constexpr Seconds kReportInterval{0.25};

Coordinator::Coordinator(CoordinatorConfig config)
    : config_(std::move(config)),
      membership_(config_.roles, config_.local_ranks),
      supervisor_(config_.supervisor, membership_),
      experts_(config_.experts, config_.placement),
      steps_(config_.steps),
      watchdog_(config_.heartbeat_timeout),
      expert_load_(config_.placement, Count(config_.experts.shard_bytes)),
      since_report_(kReportInterval) {}

bool Coordinator::Arrive(int rank, WorkerInfo worker) {
  RankSlot& slot = membership_[rank];
  // A restarted worker inherits its room: what is free now includes what the others have been promised.
  if (worker.kind == WorkerInfo::Kind::kLocal && slot.worker)
    worker.capacity.room = slot.worker->capacity.room;
  if (worker.capacity.room < 0) return false;
  experts_.Arrive(rank, slot.role.stage, worker.capacity,
                  /*needs_share=*/!std::exchange(slot.has_share, true));
  slot.state = RankSlot::State::kLoading;
  slot.worker = std::move(worker);
  watchdog_.Watch(rank);
  slots_changed_ = true;
  return true;
}

void Coordinator::Receive(int rank, Message message) {
  RankSlot& slot = membership_[rank];
  if (slot.state == RankSlot::State::kVacant) return;  // The worker's dismissal is on its way.
  watchdog_.Hear(rank);
  if (const auto* beat = std::get_if<Heartbeat>(&message)) {
    slot.first_beat_in.reset();
    slot.loaded_bytes = beat->loaded_bytes;
    watchdog_.Hear(rank, *beat, InEpoch(rank) ? std::optional(epoch_) : std::nullopt);
  } else if (auto* result = std::get_if<StepResult>(&message)) {
    slot.backoff = {};
    slot.expert_rows += result->expert_rows;
    reads_.Add(result->reads);
    // Also for an abandoned step, since the rank keeps what it has loaded.
    if (const std::string mismatch = ledger_.Check(rank, result->loaded_shards); !mismatch.empty())
      return Lose(rank, "is refused: " + mismatch);
    if (steps_.Awaits(rank, result->id)) OnResult(rank, std::move(*result));
  } else if (std::holds_alternative<CacheRead>(message) || std::holds_alternative<CacheWritten>(message)) {
    if (!steps_.OnTransfer(slot.role, std::move(message)))
      Lose(rank, "gave an answer that does not fit its pages");
  } else if (const auto* loaded = std::get_if<Loaded>(&message)) {
    if (slot.has_arrived()) OnLoaded(rank, *loaded);
  } else if (const auto* failed = std::get_if<LoadFailed>(&message)) {
    if (slot.has_arrived()) OnLoadFailed(rank, failed->error);
  } else if (const auto* corrupted = std::get_if<Corrupted>(&message)) {
    if (InEpoch(rank) && corrupted->epoch == epoch_) OnCorrupted(rank, corrupted->sender);
  } else if (const auto* formed = std::get_if<Formed>(&message)) {
    if (InEpoch(rank) && formed->epoch == epoch_ && phase_ == Phase::kForming) OnFormed(rank);
  } else if (const auto* broken = std::get_if<Broken>(&message)) {
    if (!InEpoch(rank) || broken->epoch != epoch_) return;
    const bool names_peer = broken->lost_rank >= 0 && InEpoch(broken->lost_rank);
    Lose(names_peer ? broken->lost_rank : rank, broken->error.empty()
                                                    ? fmt::format("broke off its exchange with rank {}", rank)
                                                    : "cannot connect to the others: " + broken->error);
  }
}

void Coordinator::OnLoaded(int rank, const Loaded& loaded) {
  RankSlot& slot = membership_[rank];
  reads_.Add(loaded.reads);
  const std::string mismatch = ledger_.Check(rank, slot.role, loaded);
  Send(rank, LoadVerdict{mismatch.empty()});
  if (!mismatch.empty()) return OnLoadFailed(rank, mismatch);
  experts_.FinishLoad(rank);
  watchdog_.SetLoading(rank, false);
  slot.load_fault.clear();
  slot.state = std::max(slot.state, RankSlot::State::kReady);
  slots_changed_ = true;
  routes_are_stale_ |= InEpoch(rank);
}

// A rank that has loaded before stays, since the weights in its memory may be the last good copy.
void Coordinator::OnLoadFailed(int rank, const std::string& error) {
  if (slots()[rank].state == RankSlot::State::kLoading) return Lose(rank, "is refused: " + error);
  const std::string reason = "could not load more experts, and keeps those that it has: " + error;
  if (reason != slots()[rank].load_fault) commands_.push_back({rank, ReportFault{reason}});
  supervisor_.PauseLoads(rank, reason);
  experts_.FailLoad(rank);
  watchdog_.SetLoading(rank, false);
  slots_changed_ = routes_are_stale_ = true;
}

// The next epoch has the same ranks and new links, and computes the abandoned steps again.
void Coordinator::OnCorrupted(int rank, int sender) {
  if (sender < 0 || !InEpoch(sender)) return Lose(rank, "blames a rank that is not in its epoch");
  ++checksum_errors_;
  if (const auto verdict = watchdog_.NoteCorruption(sender, rank))
    return Lose(verdict->rank, verdict->reason);
  commands_.push_back(
      {rank,
       ReportFault{fmt::format(
           "got a message from rank {} that failed its checksum, so the step is computed again", sender)}});
  AbandonEpoch();
  slots_changed_ = true;
}

void Coordinator::OnFormed(int rank) {
  watchdog_.AddPendingReplies(rank, -1);
  if (--unformed_ > 0) return;
  phase_ = Phase::kServing;
  outage_ = {};
  slots_changed_ = true;
  for (int each = 0; each < Count(roles_); ++each) {
    if (InEpoch(each)) membership_[each].state = RankSlot::State::kUp;
  }
}

void Coordinator::OnResult(int rank, StepResult result) {
  watchdog_.AddPendingReplies(rank, -1);
  expert_load_.Add(config_.experts.stages[slots()[rank].role.stage], result.expert_load);
  const StepId id = result.id;
  const std::int64_t committed = steps_.committed();
  if (!steps_.OnResult(rank, std::move(result)))
    return Lose(rank, "gave an answer that does not fit its step");
  if (steps_.committed() != committed) watchdog_.NoteCommit();
  if (id != review_step_ || --awaited_reports_ > 0) return;
  const bool all_can_load =
      std::ranges::none_of(slots(), [](const RankSlot& slot) { return slot.load_again_in.has_value(); });
  if (settled() && all_can_load && experts_.Observe(expert_load_.recent(), config_.moves_experts))
    routes_are_stale_ = slots_changed_ = true;
  expert_load_.Decay();
}

void Coordinator::Evict(int rank, const std::string& reason, Message farewell) {
  if (slots()[rank].state == RankSlot::State::kVacant) {
    membership_[rank].last_fault = reason;
    return;
  }
  Vacate(rank, reason, std::move(farewell));
  if (InEpoch(rank)) {
    ++failovers_;
    roles_[rank].reset();
    AbandonEpoch();
  }
  // A rank that is lost between two epochs takes its replica's KV cache with it all the same.
  if (const Role role = slots()[rank].role; role.attends() && phase_ == Phase::kDown)
    steps_.LoseReplica(role.replica);
}

void Coordinator::Vacate(int rank, const std::string& reason, Message farewell) {
  if (slots()[rank].has_arrived()) {
    experts_.Lose(rank);
    routes_are_stale_ = true;
  }
  supervisor_.Vacate(rank, reason);
  watchdog_.Forget(rank);
  slots_changed_ = true;
  Send(rank, std::move(farewell));
}

void Coordinator::Release(int rank) {
  const Dismissal dismissal{"is no longer needed", /*is_error=*/false};
  Vacate(rank, dismissal.reason, dismissal);
  if (const Role role = slots()[rank].role; role.attends() && phase_ == Phase::kDown)
    steps_.LoseReplica(role.replica);
}

bool Coordinator::Retire(std::span<const int> ranks) {
  if (!experts_.Retire(ranks)) return false;
  for (const int rank : ranks) {
    membership_[rank].retired = true;
    if (slots()[rank].state == RankSlot::State::kStarting) Release(rank);
  }
  slots_changed_ = routes_are_stale_ = true;
  return true;
}

void Coordinator::AbandonEpoch() {
  for (int rank = 0; rank < Count(roles_); ++rank) {
    if (InEpoch(rank)) Send(rank, Abandon{epoch_});
  }
  phase_ = Phase::kDown;
  steps_.Abandon();
  watchdog_.ClearPendingReplies();
}

void Coordinator::Tick(Seconds elapsed) {
  if (const auto verdict = watchdog_.Tick(elapsed)) Lose(verdict->rank, verdict->reason);
  if (!shortfall_.empty() && !supervisor_.ReplacementIsStarting()) outage_ += elapsed;
  since_report_ += elapsed;
  steps_.Tick(elapsed);
  started_ = started_ || settled();
  for (const Supervisor::Action& action : supervisor_.Tick(elapsed)) Supervise(action);
  TickResize(elapsed);
}

void Coordinator::Supervise(const Supervisor::Action& action) {
  switch (action.kind) {
    case Supervisor::Action::Kind::kStartWorker:
      commands_.push_back({action.rank, StartWorker{}});
      break;
    case Supervisor::Action::Kind::kEndSilentStart:
      Lose(action.rank, action.reason);
      break;
    case Supervisor::Action::Kind::kCallSpare:
      Evict(action.rank, action.reason, Rejoin{});
      break;
    case Supervisor::Action::Kind::kDropSlot:
      Retire(std::array{action.rank});
      break;
    case Supervisor::Action::Kind::kResumeLoads:
      experts_.ResumeLoads(action.rank);
      slots_changed_ = true;
  }
}

void Coordinator::Resize(int replicas) {
  if (std::ranges::any_of(slots(), &RankSlot::is_leaving)) {
    return EndResize(
        std::make_exception_ptr(InvalidArgumentError("ranks are still leaving after an earlier resize")));
  }
  for (int replica = membership_.replicas(); replica < replicas; ++replica) {
    for (const Role& role : config_.steps.layout.ReplicaRoles(replica)) supervisor_.Open(role);
  }
  resize_ = {replicas};
  slots_changed_ = true;
}

// The shrink waits for the ranks that stay for two reasons. The room of a missing one is unknown, so the
// experts may seem not to fit when they do. And while its replica is incomplete, the replicas to be retired
// may be the only ones that serve.
void Coordinator::TryShrink() {
  if (!resize_ || resize_->replicas >= membership_.replicas()) return;
  std::vector<int> leaving;
  bool more_room_is_coming = false;
  for (int rank = 0; rank < Count(slots()); ++rank) {
    const RankSlot& slot = slots()[rank];
    if (slot.retired) continue;
    if (slot.role.replica >= resize_->replicas) {
      leaving.push_back(rank);
    } else if (slot.state < RankSlot::State::kReady) {
      if (slot.role.attends()) return;
      more_room_is_coming |= slot.is_being_refilled();
    }
  }
  if (Retire(leaving)) resize_->retired = std::move(leaving);
  if (!resize_->retired.empty() || more_room_is_coming) return;
  EndResize(std::make_exception_ptr(OutOfMemoryError(
      fmt::format("the experts do not fit on the ranks of {} replicas", resize_->replicas))));
}

// A rank that is to stay may die during a shrink, or have died just before it without being noticed yet.
void Coordinator::UndoShrinkIfNeeded() {
  if (!resize_ || membership_.HasCompleteReplica() || std::ranges::none_of(slots(), &RankSlot::is_leaving))
    return;
  for (const int rank : std::exchange(resize_->retired, {})) {
    supervisor_.Reinstate(rank);
    if (const RankSlot& slot = slots()[rank]; slot.has_arrived() && slot.worker)
      experts_.Reinstate(rank, slot.worker->capacity);
  }
}

void Coordinator::TickResize(Seconds elapsed) {
  if (!resize_) return;
  if (steady() && resize_->replicas == membership_.replicas()) return EndResize(nullptr);
  for (int rank = 0; rank < Count(slots()); ++rank) {
    if (slots()[rank].has_arrived() && experts_.IsLoading(rank)) return;
  }
  if ((resize_->waited += elapsed) <= config_.resize_timeout) return;
  EndResize(std::make_exception_ptr(RankError(
      fmt::format("the resize is not complete after {:g} s (join_timeout), and the engine goes on as it is{}",
                  config_.resize_timeout.count(), membership_.Faults()))));
}

void Coordinator::EndResize(std::exception_ptr error) {
  resize_.reset();
  resize_result_ = std::move(error);
}

std::vector<Coordinator::Command> Coordinator::TakeCommands() {
  while (std::exchange(slots_changed_, false) || (awaits_boundary_ && !steps_.in_flight())) Reconcile();
  if (!shortfall_.empty() && outage_ >= config_.recovery_timeout) {
    steps_.FailAll(fmt::format("the model cannot be served, and no replacement has come within {:g} s: {}{}",
                               config_.recovery_timeout.count(), shortfall_, membership_.Faults()));
  }
  std::ranges::move(TakeTransfers(), std::back_inserter(commands_));
  PlanSteps();
  return std::exchange(commands_, {});
}

std::vector<Coordinator::Command> Coordinator::TakeTransfers() {
  std::vector<Command> commands;
  for (auto& [rank, message] : steps_.TakeTransfers()) commands.push_back({rank, std::move(message)});
  return commands;
}

void Coordinator::Reconcile() {
  UndoShrinkIfNeeded();
  TryShrink();
  StartLoads();
  awaits_boundary_ = false;
  uncovered_experts_ = experts_.UncoveredExperts();
  if (phase_ == Phase::kForming) return;
  if (phase_ == Phase::kServing && routes_are_stale_) SendRoutes();

  const auto is_spent = [&](int rank) { return slots()[rank].is_leaving() && experts_.HeldBytes(rank) == 0; };
  Roles roles = membership_.Available();
  for (int rank = 0; rank < Count(roles); ++rank) {
    if (is_spent(rank)) roles[rank].reset();
  }
  roles_.resize(roles.size());
  const bool suffices =
      !RanksWhere(roles, [](const Role& role) { return role.attends(); }).empty() && uncovered_experts_ == 0;
  shortfall_.clear();
  if (!suffices && phase_ == Phase::kDown) {
    for (auto& [rank, shards] : experts_.MakeRoom()) {
      Send(rank, Routes{.unneeded = std::move(shards)});
      slots_changed_ = true;
    }
    shortfall_ =
        membership_.HasCompleteReplica() ? experts_.DescribeUnplaced() : "no replica has all of its ranks";
  }
  const bool changes = suffices && (phase_ == Phase::kDown || roles != roles_);
  awaits_boundary_ = changes && steps_.in_flight();
  if (changes && !awaits_boundary_) FormEpoch(std::move(roles));
  for (int rank = 0; rank < Count(slots()); ++rank) {
    if (is_spent(rank) && !InEpoch(rank)) Release(rank);
  }
}

// Streams wait for the survivors and not for the newcomer, so it leaves them the host's disk and memory bus.
bool Coordinator::GivesWay(const RankSlot& newcomer) const {
  if (!started_ || phase_ != Phase::kDown || !shortfall_.empty() ||
      newcomer.state != RankSlot::State::kLoading)
    return false;
  for (int rank = 0; rank < Count(slots()); ++rank) {
    const RankSlot& slot = slots()[rank];
    if (slot.state >= RankSlot::State::kReady && experts_.IsLoading(rank) &&
        slot.worker.value().capacity.host == newcomer.worker.value().capacity.host)
      return true;
  }
  return false;
}

void Coordinator::StartLoads() {
  for (int rank = 0; rank < Count(slots()); ++rank) {
    if (!slots()[rank].has_arrived() || GivesWay(slots()[rank])) continue;
    std::optional<std::vector<ExpertShard>> shards = experts_.StartLoad(rank);
    if (!shards) continue;
    Send(rank,
         Load{std::move(*shards), /*urgent=*/!InEpoch(rank), /*reopens=*/!slots()[rank].load_fault.empty()});
    watchdog_.SetLoading(rank, true);
  }
}

void Coordinator::FormEpoch(Roles roles) {
  phase_ = Phase::kForming;
  roles_ = std::move(roles);
  ++epoch_;
  unformed_ = 0;
  for (int rank = 0; rank < Count(roles_); ++rank) {
    if (!InEpoch(rank)) continue;
    Send(rank, Form{epoch_, roles_});
    watchdog_.AddPendingReplies(rank, 1);
    ++unformed_;
  }
  steps_.Begin(epoch_, roles_);
  routes_are_stale_ = true;
}

// Workers take messages in order, so all of them change routes between the same two steps.
void Coordinator::SendRoutes() {
  routes_are_stale_ = false;
  roles_.resize(slots().size());
  std::vector<Routes> routes = experts_.Route(roles_);
  for (int rank = 0; rank < Count(routes); ++rank) {
    slots_changed_ |= !routes[rank].unneeded.empty();
    if (InEpoch(rank)) Send(rank, std::move(routes[rank]));
  }
}

void Coordinator::PlanSteps() {
  while (phase_ == Phase::kServing && !awaits_boundary_) {
    const bool reviews = steps_since_review_ + 1 >= config_.load_interval;
    const bool reports_load = reviews || since_report_ >= kReportInterval;
    std::vector<std::optional<StepPlan>> plans = steps_.Plan(reports_load);
    if (plans.empty()) return;
    steps_since_review_ = reviews ? 0 : steps_since_review_ + 1;
    if (reports_load) since_report_ = {};
    if (reviews) awaited_reports_ = 0;
    for (int rank = 0; rank < Count(plans); ++rank) {
      std::optional<StepPlan>& plan = plans[rank];
      if (!plan) continue;
      if (reviews) {
        review_step_ = plan->id;
        ++awaited_reports_;
      }
      Send(rank, std::move(*plan));
      watchdog_.AddPendingReplies(rank, 1);
    }
  }
}

bool Coordinator::steady() const {
  if (phase_ != Phase::kServing || slots_changed_ || awaits_boundary_) return false;
  for (int rank = 0; rank < Count(slots()); ++rank) {
    const RankSlot& slot = slots()[rank];
    const bool in_order = !slot.has_arrived() ? slot.retired || !slot.role.attends()
                                              : !slot.retired && InEpoch(rank) && !experts_.IsLoading(rank);
    if (!in_order) return false;
  }
  return true;
}

bool Coordinator::settled() const { return steady() && std::ranges::none_of(slots(), &RankSlot::is_missing); }

EngineStats Coordinator::stats() const {
  EngineStats stats = steps_.stats();
  stats.failovers = failovers_;
  stats.checksum_errors = checksum_errors_;
  stats.expert_hits = reads_.expert_hits;
  stats.expert_misses = reads_.expert_misses;
  stats.expert_bytes_read = reads_.expert_bytes;
  stats.weight_cache_hits = reads_.cache_hits;
  stats.weight_cache_misses = reads_.cache_misses;
  stats.weight_cache_bytes_read = reads_.cache_bytes;
  return stats;
}

}  // namespace moiety
