#include "engine/coordinator/coordinator.h"

#include <fmt/core.h>

#include <algorithm>

namespace moiety {

using State = Membership::State;

// Often enough for a live view of the experts' load.
constexpr Seconds kReportInterval{0.25};

Coordinator::Coordinator(CoordinatorConfig config)
    : config_(std::move(config)),
      membership_(config_.roles),
      experts_(config_.experts, config_.placement),
      steps_(config_.steps),
      watchdog_(config_.heartbeat_timeout),
      expert_load_(config_.placement, Count(config_.experts.shard_bytes)),
      since_report_(kReportInterval) {}

bool Coordinator::RetireReplicas(int first) {
  std::vector<int> ranks;
  for (int rank = 0; rank < Count(slots()); ++rank) {
    if (slots()[rank].role.replica >= first && !slots()[rank].retired) ranks.push_back(rank);
  }
  return ranks.empty() || Retire(ranks);
}

bool Coordinator::Retire(std::span<const int> ranks) {
  if (!experts_.Retire(ranks)) return false;
  for (const int rank : ranks) membership_[rank].retired = true;
  slots_changed_ = routes_are_stale_ = true;
  return true;
}

void Coordinator::Arrive(int rank, const RankCapacity& capacity) {
  Membership::RankSlot& slot = membership_[rank];
  slot.state = State::kLoading;
  experts_.Arrive(rank, slot.role.stage, capacity, /*needs_share=*/!std::exchange(slot.has_share, true));
  watchdog_.Watch(rank);
  slots_changed_ = true;
}

void Coordinator::Receive(int rank, Message message) {
  watchdog_.Hear(rank);
  if (const auto* beat = std::get_if<Heartbeat>(&message)) {
    watchdog_.Hear(rank, *beat, InEpoch(rank) ? std::optional(epoch_) : std::nullopt);
  } else if (auto* result = std::get_if<StepResult>(&message)) {
    if (steps_.Awaits(rank, result->id)) OnResult(rank, std::move(*result));
  } else if (std::holds_alternative<Loaded>(message)) {
    experts_.FinishLoad(rank);
    watchdog_.SetLoading(rank, false);
    membership_[rank].state = State::kReady;
    slots_changed_ = true;
    routes_are_stale_ |= InEpoch(rank);
  } else if (const auto* formed = std::get_if<Formed>(&message)) {
    if (!InEpoch(rank) || formed->epoch != epoch_ || phase_ != Phase::kForming) return;
    watchdog_.Owe(rank, -1);
    if (--unformed_ > 0) return;
    phase_ = Phase::kServing;
    outage_ = {};
    slots_changed_ = true;
    up_.assign(roles_.size(), false);
    for (int each = 0; each < Count(roles_); ++each) up_[each] = InEpoch(each);
  } else if (const auto* broken = std::get_if<Broken>(&message)) {
    if (!InEpoch(rank) || broken->epoch != epoch_) return;
    const bool names_peer = broken->lost_rank >= 0 && InEpoch(broken->lost_rank);
    Lose(names_peer ? broken->lost_rank : rank, broken->error.empty()
                                                    ? fmt::format("broke off its exchange with rank {}", rank)
                                                    : "cannot connect to the others: " + broken->error);
  }
}

void Coordinator::OnResult(int rank, StepResult result) {
  watchdog_.Owe(rank, -1);
  expert_load_.Add(config_.experts.stages[slots()[rank].role.stage], result.expert_load);
  const StepId id = result.id;
  if (!steps_.OnResult(rank, std::move(result)))
    return Lose(rank, "gave an answer that does not fit its step");
  if (id != review_step_ || --awaited_reports_ > 0) return;
  if (settled() && experts_.Observe(expert_load_.recent(), config_.moves_experts))
    routes_are_stale_ = slots_changed_ = true;
  expert_load_.Fade();
}

void Coordinator::Lose(int rank, const std::string& reason) {
  if (slots()[rank].state == State::kVacant) {
    membership_[rank].last_fault = reason;
    return;
  }
  Vacate(rank, {reason});
  if (InEpoch(rank)) {
    ++failovers_;
    roles_[rank].reset();
    AbandonEpoch();
  }
  // It may have been lost between two epochs, and the cache of its replica is gone all the same.
  if (const Role role = slots()[rank].role; role.attends() && phase_ == Phase::kDown)
    steps_.LoseReplica(role.replica);
}

void Coordinator::Vacate(int rank, Dismissal dismissal) {
  membership_[rank].state = State::kVacant;
  membership_[rank].last_fault = dismissal.reason;
  if (rank < Count(up_)) up_[rank] = false;
  experts_.Lose(rank);
  watchdog_.Forget(rank);
  slots_changed_ = routes_are_stale_ = true;
  Send(rank, std::move(dismissal));
}

void Coordinator::AbandonEpoch() {
  for (int rank = 0; rank < Count(roles_); ++rank) {
    if (InEpoch(rank)) Send(rank, Abandon{epoch_});
  }
  phase_ = Phase::kDown;
  steps_.Abandon();
  watchdog_.ForgiveAll();
}

void Coordinator::Tick(Seconds elapsed) {
  if (const auto verdict = watchdog_.Tick(elapsed)) Lose(verdict->rank, verdict->reason);
  if (!shortfall_.empty()) outage_ += elapsed;
  since_report_ += elapsed;
  steps_.Tick(elapsed);
}

std::vector<Coordinator::Command> Coordinator::TakeCommands() {
  while (std::exchange(slots_changed_, false) || (awaits_boundary_ && !steps_.in_flight())) Reconcile();
  if (!shortfall_.empty() && outage_ >= config_.recovery_timeout) {
    steps_.FailAll(fmt::format("the model cannot be served, and no replacement has come within {:g} s: {}{}",
                               config_.recovery_timeout.count(), shortfall_, membership_.Faults()));
  }
  PlanSteps();
  return std::exchange(commands_, {});
}

void Coordinator::Reconcile() {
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
        membership_.CanManAReplica() ? experts_.DescribeUnplaced() : "no replica has all of its ranks";
  }
  const bool changes = suffices && (phase_ == Phase::kDown || roles != roles_);
  awaits_boundary_ = changes && steps_.in_flight();
  if (changes && !awaits_boundary_) FormEpoch(std::move(roles));
  for (int rank = 0; rank < Count(slots()); ++rank) {
    if (is_spent(rank) && !InEpoch(rank)) Vacate(rank, {"is no longer needed", /*is_error=*/false});
  }
}

void Coordinator::StartLoads() {
  for (int rank = 0; rank < Count(slots()); ++rank) {
    if (slots()[rank].state == State::kVacant) continue;
    std::optional<std::vector<ExpertShard>> shards = experts_.StartLoad(rank);
    if (!shards) continue;
    Send(rank, Load{std::move(*shards), /*urgent=*/!InEpoch(rank)});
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
    watchdog_.Owe(rank, 1);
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
      watchdog_.Owe(rank, 1);
    }
  }
}

bool Coordinator::steady() const {
  if (phase_ != Phase::kServing || slots_changed_ || awaits_boundary_) return false;
  for (int rank = 0; rank < Count(slots()); ++rank) {
    const Membership::RankSlot& slot = slots()[rank];
    const bool in_order = slot.state == State::kVacant
                              ? slot.retired || !slot.role.attends()
                              : !slot.retired && InEpoch(rank) && !experts_.IsLoading(rank);
    if (!in_order) return false;
  }
  return true;
}

bool Coordinator::settled() const {
  return steady() && std::ranges::none_of(slots(), &Membership::RankSlot::is_missing);
}

EngineStats Coordinator::stats() const {
  EngineStats stats = steps_.stats();
  stats.failovers = failovers_;
  return stats;
}

}  // namespace moiety
