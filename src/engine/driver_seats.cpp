// Keeping a running engine's seats filled: restarts, newcomers and resizing.

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/log.h"
#include "engine/driver.h"

namespace moiety {
namespace {

using namespace std::chrono_literals;
using State = Membership::State;

constexpr Seconds kFirstRestartDelay = 100ms;
constexpr Seconds kLongestRestartDelay = 30s;
constexpr int kKeptFailures = 20;

std::string Describe(int rank, const Role& role) {
  if (!role.attends()) return fmt::format("rank {}: stage {}, experts only", rank, role.stage);
  return fmt::format("rank {}: stage {}, replica {}, slice {}", rank, role.stage, role.replica, role.slice);
}

}  // namespace

void Driver::AddSeat(int rank, const Role& role, bool local) {
  seats_.resize(std::max(Count(seats_), rank + 1));
  seats_[rank] = {.info = {.rank = rank, .role = Published(role)}, .local = local};
  if (trace_) trace_->NameRank(rank, Describe(rank, role));
  if (local) cluster_.Spawn(rank);
}

void Driver::OnVacancy(int rank, const std::string& reason, bool is_error) {
  Seat& seat = seats_[rank];
  if (is_error) {
    LogWarning(fmt::format("rank {} {}", rank, reason));
    if (Count(failures_) == kKeptFailures) failures_.erase(failures_.begin());
    failures_.push_back({std::chrono::system_clock::now(), rank, reason});
  }
  if (!seat.local || !blueprint_.options.restart_workers) return;
  seat.restart_in = std::max(seat.next_delay, kFirstRestartDelay);
  seat.next_delay = std::min(2 * *seat.restart_in, kLongestRestartDelay);
}

void Driver::Tend(Seat& seat, Seconds elapsed) {
  const int rank = seat.info.rank;
  const Membership::Seat& state = coordinator_->seats()[rank];
  // A worker that has served for a while did not fail for the reason of the one before.
  if (coordinator_->IsUp(rank)) seat.next_delay = std::max(seat.next_delay - elapsed, Seconds(0));
  if (!state.is_missing() || cluster_.At(rank) != nullptr) return;
  seat.vacant_for += elapsed;
  if (seat.restart_in) {
    if ((*seat.restart_in -= elapsed) > 0s) return;
    seat.restart_in.reset();
    cluster_.Spawn(rank);
  } else if (state.role.attends()) {
    if (!seat.has_called_spare) seat.has_called_spare = CallSpare();
  } else if (rank >= Count(blueprint_.roles) &&
             seat.vacant_for.count() > blueprint_.options.recovery_timeout) {
    // An additional worker has left for good.
    if (!coordinator_->Retire(std::array{rank})) seat.vacant_for = -kLongestRestartDelay;
  }
}

bool Driver::CallSpare() {
  for (Worker* worker : cluster_.Seated()) {
    const int rank = worker->rank.value_or(0);
    if (worker->process || worker->offer.expert_only || coordinator_->seats()[rank].role.attends()) continue;
    LogInfo(fmt::format("rank {} ({}) is called to a vacant rank with attention", rank, worker->Describe()));
    cluster_.Dismiss(*worker, Rejoin{});
    coordinator_->Lose(rank, "has moved to another rank");
    return true;
  }
  return false;
}

void Driver::AdmitNewcomers() {
  for (auto next = cluster_.workers().begin(); next != cluster_.workers().end();) {
    Worker& worker = *next++;
    if (worker.stage == Worker::Stage::kOffered) {
      if (!worker.rank) cluster_.Seat(worker, SeatFor(worker.offer));
      admission_.Probe(std::array{&worker}, [&](int rank) { return coordinator_->seats()[rank].role; });
    } else if (worker.stage == Worker::Stage::kProbed) {
      SetUpNewcomer(worker);
    }
  }
}

void Driver::SetUpNewcomer(Worker& worker) {
  const int rank = worker.rank.value_or(0);
  const RoleBytes bytes = blueprint_.BytesOf(coordinator_->seats()[rank].role);
  const Resources resources = admission_.ResourcesOf(std::array{&worker}).front();
  // The others that have not loaded yet have seen the same free memory.
  const auto sharers = std::ranges::count_if(cluster_.Seated(), [&](const Worker* other) {
    const bool nearby = other->probed.gpu == worker.probed.gpu &&
                        ((worker.process && other->process) || other->offer.machine == worker.offer.machine);
    return other == &worker ||
           (nearby && !worker.offer.memory_limit && !coordinator_->IsUp(other->rank.value_or(0)));
  });
  const std::int64_t cache = layout_.limits.pages * bytes.page;
  std::int64_t room = (resources.memory - cache) / sharers - bytes.weights - bytes.working;
  // A restarted worker inherits its room: what is free now includes what the others have been promised.
  if (worker.process) room = seats_[rank].room.value_or(room);
  if (room >= 0) return SetUp(worker, resources, room);
  cluster_.End(
      worker, fmt::format("has {} of memory{}, but needs {} before any expert", FormatBytes(resources.memory),
                          sharers > 1 ? fmt::format(" with {} others", sharers - 1) : "",
                          FormatBytes(bytes.weights + bytes.working + cache)));
}

// A vacant seat that the worker can fill, one with attention first, and else a new one for experts.
int Driver::SeatFor(const Offer& offer) {
  std::vector<Role> roles;
  std::optional<int> best;
  for (const Seat& seat : seats_) {
    const int rank = seat.info.rank;
    const Membership::Seat& state = coordinator_->seats()[rank];
    if (!state.retired) roles.push_back(state.role);
    if (!state.is_missing() || seat.restart_in || cluster_.At(rank) != nullptr ||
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
  for (Worker* worker : cluster_.Seated()) {
    const Membership::Seat& seat = coordinator_->seats()[worker->rank.value_or(0)];
    if (seat.retired && !seat.is_leaving())
      cluster_.Dismiss(*worker, Dismissal{"is no longer needed", /*is_error=*/false});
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
  const bool loading =
      std::ranges::any_of(seats_, [&](const Seat& seat) { return coordinator_->IsLoading(seat.info.rank); });
  const Seconds waited = resize_wait_.value_or(0s) + (loading ? 0s : elapsed);
  const double timeout = blueprint_.options.join_timeout;
  resize_wait_.reset();
  if (coordinator_->steady()) {
    mailbox_.EndResize(nullptr);
  } else if (waited.count() > timeout) {
    mailbox_.EndResize(std::make_exception_ptr(RankError(fmt::format(
        "the resize is not complete after {:g} s (join_timeout), and the engine goes on as it is{}", timeout,
        coordinator_->Faults()))));
  } else {
    resize_wait_ = waited;
  }
}

}  // namespace moiety
