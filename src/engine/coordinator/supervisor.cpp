#include "engine/coordinator/supervisor.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace moiety {
namespace {

constexpr Seconds kFirstBackoff{0.1};
constexpr Seconds kLongestBackoff{30};
constexpr Seconds kFirstLoadBackoff{1};
constexpr Seconds kLongestLoadBackoff{60};
constexpr Seconds kShortestStartTimeout{1};
constexpr Seconds kLongestStartTimeout{60};

// Counts a timer down. Returns true once, when it runs out.
bool Expires(std::optional<Seconds>& timer, Seconds elapsed) {
  if (!timer || (*timer -= elapsed) > Seconds(0)) return false;
  timer.reset();
  return true;
}

}  // namespace

SupervisorConfig SupervisorConfig::For(const EngineOptions& options) {
  // A start gets a quarter of recovery_timeout, so that by default requests outlast two frozen starts in a
  // row.
  const Seconds start_timeout(std::max(options.recovery_timeout / 4, options.heartbeat_timeout));
  return {.restart_workers = options.restart_workers,
          .start_timeout = std::max(start_timeout, kShortestStartTimeout),
          .vacancy_timeout = Seconds(options.recovery_timeout)};
}

Supervisor::Supervisor(SupervisorConfig config, Membership& membership)
    : config_(std::move(config)),
      membership_(membership),
      first_extra_rank_(Count(membership.slots())),
      grows_locally_(std::ranges::all_of(membership.slots(), &RankSlot::local)) {}

int Supervisor::Join(WorkerInfo::Kind kind) {
  const std::vector<RankSlot>& slots = membership_.slots();
  // The lowest replicas are those that a shrink keeps.
  const auto urgency = [&](int rank) {
    return std::pair(!slots[rank].role.attends(), slots[rank].role.replica);
  };
  std::vector<Role> roles;
  std::optional<int> best;
  for (int rank = 0; rank < Count(slots); ++rank) {
    const RankSlot& slot = slots[rank];
    if (!slot.retired) roles.push_back(slot.role);
    if (!slot.is_missing() || slot.is_being_refilled()) continue;
    if (slot.role.attends() && kind == WorkerInfo::Kind::kExpertOnly) continue;
    if (!best || urgency(rank) < urgency(*best)) best = rank;
  }
  const int rank = best ? *best : membership_.Open(config_.extra_role(roles), /*local=*/false);
  BeginStart(membership_[rank]);
  return rank;
}

void Supervisor::Open(const Role& role) {
  const int rank = membership_.Open(role, grows_locally_);
  if (grows_locally_) membership_[rank].restart_in = Seconds(0);
}

void Supervisor::Reinstate(int rank) {
  RankSlot& slot = membership_[rank];
  slot.retired = false;
  if (slot.has_arrived()) return;
  slot.has_share = false;
  if (slot.local && config_.restart_workers) slot.restart_in = kFirstBackoff;
}

void Supervisor::Vacate(int rank, std::string reason) {
  RankSlot& slot = membership_[rank];
  slot.start_has_failed = slot.state == RankSlot::State::kStarting;
  if (slot.has_arrived()) {
    slot.silent_starts = 0;
    slot.has_called_spare = false;
  }
  slot.state = RankSlot::State::kVacant;
  slot.last_fault = std::move(reason);
  slot.loaded_bytes = 0;
  slot.first_beat_in.reset();
  slot.load_fault.clear();
  slot.load_again_in.reset();
  if (rank >= first_extra_rank_ && !slot.role.attends()) slot.drop_in = config_.vacancy_timeout;
  if (!slot.local || !config_.restart_workers) return;
  const Seconds delay = std::max(slot.backoff, kFirstBackoff);
  slot.restart_in = delay;
  slot.backoff = std::min(2 * delay, kLongestBackoff);
}

void Supervisor::PauseLoads(int rank, std::string reason) {
  RankSlot& slot = membership_[rank];
  slot.load_backoff =
      slot.load_fault.empty() ? kFirstLoadBackoff : std::min(2 * slot.load_backoff, kLongestLoadBackoff);
  slot.load_again_in = slot.load_backoff;
  slot.load_fault = std::move(reason);
}

bool Supervisor::ReplacementIsStarting() const {
  return std::ranges::any_of(membership_.slots(), [](const RankSlot& slot) {
    return slot.state == RankSlot::State::kStarting && !slot.first_beat_in && !slot.start_has_failed;
  });
}

// From its first heartbeat on, a worker is the Watchdog's to judge.
void Supervisor::BeginStart(RankSlot& slot) const {
  slot.state = RankSlot::State::kStarting;
  slot.first_beat_in = StartTimeout(slot);
}

// The timeout grows, so that a worker that is only slow, on a cold disk for example, gets through in the end.
Seconds Supervisor::StartTimeout(const RankSlot& slot) const {
  if (!config_.restart_workers) return kLongestStartTimeout;  // There is no second attempt.
  return std::min(config_.start_timeout * std::exp2(slot.silent_starts), kLongestStartTimeout);
}

std::optional<int> Supervisor::FindSpare(std::span<const Action> actions) const {
  for (int rank = 0; rank < Count(membership_.slots()); ++rank) {
    const RankSlot& slot = membership_.slots()[rank];
    const bool can_attend =
        slot.has_arrived() && slot.worker && slot.worker->kind == WorkerInfo::Kind::kRemote;
    if (can_attend && !slot.role.attends() && std::ranges::count(actions, rank, &Action::rank) == 0)
      return rank;
  }
  return std::nullopt;
}

std::vector<Supervisor::Action> Supervisor::Tick(Seconds elapsed) {
  std::vector<Action> actions;
  for (int rank = 0; rank < Count(membership_.slots()); ++rank) {
    RankSlot& slot = membership_[rank];
    // A worker that has served for a while did not fail for the same reason as the one before.
    if (slot.state == RankSlot::State::kUp) slot.backoff = std::max(slot.backoff - elapsed, Seconds(0));
    if (Expires(slot.load_again_in, elapsed)) actions.push_back({Action::Kind::kResumeLoads, rank});
    if (!slot.is_missing()) continue;

    if (Expires(slot.first_beat_in, elapsed)) {
      actions.push_back({Action::Kind::kEndSilentStart, rank,
                         fmt::format("has not come up within {:g} s", StartTimeout(slot).count())});
      ++slot.silent_starts;
    } else if (Expires(slot.restart_in, elapsed)) {
      BeginStart(slot);
      actions.push_back({Action::Kind::kStartWorker, rank});
    }
    if (slot.is_being_refilled()) continue;

    if (Expires(slot.drop_in, elapsed)) {
      actions.push_back({Action::Kind::kDropSlot, rank});
      slot.drop_in = kLongestBackoff;  // The slot stays while its experts fit nowhere else.
    }
    // Only one spare is called for a vacancy: if it cannot fill the slot, the others may not either, and each
    // call costs a worker that was serving experts.
    if (!slot.role.attends() || slot.has_called_spare) continue;
    if (const std::optional<int> spare = FindSpare(actions)) {
      actions.push_back({Action::Kind::kCallSpare, *spare, "has moved to another rank"});
      slot.has_called_spare = true;
    }
  }
  return actions;
}

}  // namespace moiety
