#include "engine/coordinator/supervisor.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace moiety {
namespace {

constexpr Seconds kFirstBackoff{0.1};
constexpr Seconds kLongestBackoff{30};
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
  // A start gets a quarter of recovery_timeout, so that requests outlast two frozen starts in a row.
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
  std::vector<Role> roles;
  std::optional<int> best;
  for (int rank = 0; rank < Count(slots); ++rank) {
    const RankSlot& slot = slots[rank];
    if (!slot.retired) roles.push_back(slot.role);
    if (!slot.is_missing() || slot.is_being_refilled()) continue;
    if (slot.role.attends() && kind == WorkerInfo::Kind::kExpertOnly) continue;
    if (!best || (slot.role.attends() && !slots[*best].role.attends())) best = rank;
  }
  const int rank = best ? *best : membership_.Open(config_.extra_role(roles), /*local=*/false);
  membership_[rank].state = RankSlot::State::kStarting;
  return rank;
}

void Supervisor::Open(const Role& role) {
  const int rank = membership_.Open(role, grows_locally_);
  if (grows_locally_) membership_[rank].restart_in = Seconds(0);
}

void Supervisor::Vacate(int rank, std::string reason) {
  RankSlot& slot = membership_[rank];
  slot.state = RankSlot::State::kVacant;
  slot.last_fault = std::move(reason);
  slot.loaded_bytes = 0;
  slot.start_ends_in.reset();
  slot.retry_in = slot.role.attends() ? Seconds(0) : config_.vacancy_timeout;
  if (!slot.local || !config_.restart_workers) return;
  const Seconds delay = std::max(slot.backoff, kFirstBackoff);
  slot.restart_in = delay;
  slot.backoff = std::min(2 * delay, kLongestBackoff);
}

// The timeout grows, so that a worker that is only slow, on a cold disk for example, gets through in the end.
Seconds Supervisor::StartTimeout(const RankSlot& slot) const {
  return std::min(config_.start_timeout * std::exp2(slot.slow_starts), kLongestStartTimeout);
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
    if (slot.has_arrived()) slot.slow_starts = 0;
    // A worker that has served for a while did not fail for the same reason as the one before.
    if (slot.state == RankSlot::State::kUp) slot.backoff = std::max(slot.backoff - elapsed, Seconds(0));
    if (!slot.is_missing()) continue;

    if (Expires(slot.start_ends_in, elapsed)) {
      actions.push_back({Action::Kind::kEndSlowStart, rank,
                         fmt::format("has not come up within {:g} s", StartTimeout(slot).count())});
      ++slot.slow_starts;
    } else if (Expires(slot.restart_in, elapsed)) {
      slot.state = RankSlot::State::kStarting;
      slot.start_ends_in = StartTimeout(slot);
      actions.push_back({Action::Kind::kStartWorker, rank});
    }
    if (slot.is_being_refilled() || (slot.retry_in -= elapsed) > Seconds(0)) continue;

    if (!slot.role.attends()) {
      if (rank >= first_extra_rank_) actions.push_back({Action::Kind::kDropSlot, rank});
      slot.retry_in = kLongestBackoff;  // The slot stays while its experts fit nowhere else.
    } else if (const std::optional<int> spare = FindSpare(actions)) {
      actions.push_back({Action::Kind::kCallSpare, *spare, "has moved to another rank"});
      slot.retry_in = StartTimeout(slot);  // The spare may never come back.
    }
  }
  return actions;
}

}  // namespace moiety
