// Keeping a running engine's slots filled: restarts, newcomers and resizing.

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

void Driver::AddSlot(int rank, const Role& role, bool local) {
  slots_.resize(std::max(Count(slots_), rank + 1));
  slots_[rank] = {.info = {.rank = rank, .role = Published(role)}, .local = local};
  if (trace_) trace_->NameRank(rank, Describe(rank, role));
  if (local) cluster_.Spawn(rank);
}

void Driver::OnVacancy(int rank, const std::string& reason, bool is_error) {
  RankSlot& slot = slots_[rank];
  if (is_error) {
    LogWarning(fmt::format("rank {} {}", rank, reason));
    if (Count(failures_) == kKeptFailures) failures_.erase(failures_.begin());
    failures_.push_back({std::chrono::system_clock::now(), rank, reason});
  }
  if (!slot.local || !plan_.options.restart_workers) return;
  slot.restart_in = std::max(slot.next_delay, kFirstRestartDelay);
  slot.next_delay = std::min(2 * *slot.restart_in, kLongestRestartDelay);
}

void Driver::Tend(RankSlot& slot, Seconds elapsed) {
  const int rank = slot.info.rank;
  const Membership::RankSlot& state = coordinator_->slots()[rank];
  // A worker that has served for a while did not fail for the reason of the one before.
  if (coordinator_->IsUp(rank)) slot.next_delay = std::max(slot.next_delay - elapsed, Seconds(0));
  if (!state.is_missing() || cluster_.At(rank) != nullptr) return;
  slot.vacant_for += elapsed;
  if (slot.restart_in) {
    if ((*slot.restart_in -= elapsed) > 0s) return;
    slot.restart_in.reset();
    cluster_.Spawn(rank);
  } else if (state.role.attends()) {
    if (!slot.has_called_spare) slot.has_called_spare = CallSpare();
  } else if (rank >= Count(plan_.roles) && slot.vacant_for.count() > plan_.options.recovery_timeout) {
    // An additional worker has left for good.
    if (!coordinator_->Retire(std::array{rank})) slot.vacant_for = -kLongestRestartDelay;
  }
}

bool Driver::CallSpare() {
  for (Worker* worker : cluster_.Assigned()) {
    const int rank = worker->rank.value_or(0);
    if (worker->process || worker->offer.expert_only || coordinator_->slots()[rank].role.attends()) continue;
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
      if (!worker.rank) cluster_.Assign(worker, SlotFor(worker.offer));
      probe_.Probe(std::array{&worker}, [&](int rank) { return coordinator_->slots()[rank].role; });
    } else if (worker.stage == Worker::Stage::kProbed) {
      SetUpNewcomer(worker);
    }
  }
}

void Driver::SetUpNewcomer(Worker& worker) {
  const int rank = worker.rank.value_or(0);
  const RoleBytes bytes = plan_.BytesOf(coordinator_->slots()[rank].role);
  const Resources resources = probe_.ResourcesOf(std::array{&worker}).front();
  // The others that have not loaded yet have seen the same free memory.
  const auto sharers = std::ranges::count_if(cluster_.Assigned(), [&](const Worker* other) {
    const bool nearby = other->probed.gpu == worker.probed.gpu &&
                        ((worker.process && other->process) || other->offer.machine == worker.offer.machine);
    return other == &worker ||
           (nearby && !worker.offer.memory_limit && !coordinator_->IsUp(other->rank.value_or(0)));
  });
  const std::int64_t cache = layout_.limits.pages * bytes.page;
  std::int64_t room = (resources.memory - cache) / sharers - bytes.weights - bytes.working;
  // A restarted worker inherits its room: what is free now includes what the others have been promised.
  if (worker.process) room = slots_[rank].room.value_or(room);
  if (room >= 0) return SetUp(worker, resources, room);
  cluster_.End(
      worker, fmt::format("has {} of memory{}, but needs {} before any expert", FormatBytes(resources.memory),
                          sharers > 1 ? fmt::format(" with {} others", sharers - 1) : "",
                          FormatBytes(bytes.weights + bytes.working + cache)));
}

// A vacant slot that the worker can fill, one with attention first, and else a new one for experts.
int Driver::SlotFor(const Offer& offer) {
  std::vector<Role> roles;
  std::optional<int> best;
  for (const RankSlot& slot : slots_) {
    const int rank = slot.info.rank;
    const Membership::RankSlot& state = coordinator_->slots()[rank];
    if (!state.retired) roles.push_back(state.role);
    if (!state.is_missing() || slot.restart_in || cluster_.At(rank) != nullptr ||
        (offer.expert_only && state.role.attends()))
      continue;
    if (!best || (state.role.attends() && !coordinator_->slots()[*best].role.attends())) best = rank;
  }
  if (best) return *best;
  const Role role = plan_.NextExpertOnlyRole(roles);
  const int rank = coordinator_->OpenSlot(role);
  AddSlot(rank, role, /*local=*/false);
  return rank;
}

void Driver::BeginResize(int replicas) {
  try {
    plan_.CheckReplicas(replicas);
    if (std::ranges::any_of(coordinator_->slots(), &Membership::RankSlot::is_leaving))
      Fail<InvalidArgumentError>("ranks are still leaving after an earlier resize");
    if (!coordinator_->RetireReplicas(replicas)) {
      Fail<OutOfMemoryError>("the experts do not fit on the ranks of {} replicas", replicas);
    }
  } catch (const Error&) {
    return mailbox_.EndResize(std::current_exception());
  }
  for (Worker* worker : cluster_.Assigned()) {
    const Membership::RankSlot& slot = coordinator_->slots()[worker->rank.value_or(0)];
    if (slot.retired && !slot.is_leaving())
      cluster_.Dismiss(*worker, Dismissal{"is no longer needed", /*is_error=*/false});
  }
  for (; replicas_ < replicas; ++replicas_) {
    for (const Role& role : plan_.ReplicaRoles(replicas_)) {
      AddSlot(coordinator_->OpenSlot(role), role,
              /*local=*/plan_.local_ranks == Count(plan_.roles));
    }
  }
  replicas_ = replicas;
  resize_wait_ = 0s;
}

void Driver::ContinueResize(Seconds elapsed) {
  const bool loading = std::ranges::any_of(
      slots_, [&](const RankSlot& slot) { return coordinator_->IsLoading(slot.info.rank); });
  const Seconds waited = resize_wait_.value_or(0s) + (loading ? 0s : elapsed);
  const double timeout = plan_.options.join_timeout;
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
