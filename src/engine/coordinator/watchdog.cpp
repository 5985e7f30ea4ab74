#include "engine/coordinator/watchdog.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace moiety {
namespace {

constexpr Seconds kLeastStallTimeout{1};
// A load may stall for at least this long, since a disk may be slow to answer.
constexpr Seconds kLeastLoadTimeout{60};
// Well below the attempts that a request gets, so that it outlasts a faulty link.
constexpr int kMostCorruptions = 4;

}  // namespace

Watchdog::Watchdog(Seconds heartbeat_timeout)
    : heartbeat_timeout_(heartbeat_timeout),
      stall_timeout_(std::max(3 * heartbeat_timeout, kLeastStallTimeout)) {}

void Watchdog::Hear(int rank, const Heartbeat& beat, std::optional<std::uint32_t> epoch) {
  Rank& state = ranks_.at(rank);
  const Heartbeat before = std::exchange(state.last, beat);
  if (beat.loaded_bytes != before.loaded_bytes || beat.cached_bytes != before.cached_bytes)
    state.stalled_load = {};
  if (beat.tasks != before.tasks) state.stalled = state.idle = {};
  if (beat.epoch != epoch) state.last.awaited_rank = -1;
  if (beat.waits != before.waits && beat.epoch == epoch) state.stalled = state.not_waiting = {};
}

void Watchdog::AddPendingReplies(int rank, int count) {
  Rank& state = ranks_.at(rank);
  state.pending_replies += count;
  if (count < 0) state.stalled = state.idle = {};
}

void Watchdog::ClearPendingReplies() {
  for (auto& [rank, state] : ranks_) {
    state.pending_replies = 0;
    state.last.awaited_rank = -1;
    state.stalled = state.idle = {};
  }
}

void Watchdog::SetLoading(int rank, bool loading) {
  ranks_.at(rank).loading = loading;
  ranks_.at(rank).stalled_load = {};
}

// As with a broken link, the end that is involved more often is the likelier fault, and else the higher rank.
std::optional<Watchdog::Verdict> Watchdog::NoteCorruption(int sender, int receiver) {
  const auto [count, rank] =
      std::max(std::pair(++corruptions_[sender], sender), std::pair(++corruptions_[receiver], receiver));
  if (count < kMostCorruptions) return std::nullopt;
  return Verdict{rank, fmt::format("has a link that corrupted a step {} times in a row", count)};
}

std::optional<Watchdog::Verdict> Watchdog::Tick(Seconds elapsed) {
  for (auto& [rank, state] : ranks_) {
    state.silent += elapsed;
    state.idle += elapsed;
    state.not_waiting += elapsed;
    if (state.loading) state.stalled_load += elapsed;
    if (state.pending_replies > 0) state.stalled += elapsed;
  }
  const Seconds load_timeout = std::max(stall_timeout_, kLeastLoadTimeout);
  for (const auto& [rank, state] : ranks_) {
    if (state.silent > heartbeat_timeout_) {
      return Verdict{rank, fmt::format("has been silent for more than {} s", heartbeat_timeout_.count())};
    }
    if (state.stalled > stall_timeout_) {
      return Verdict{rank, fmt::format("has made no progress for more than {:g} s", stall_timeout_.count())};
    }
    if (state.stalled_load > load_timeout) {
      return Verdict{rank, fmt::format("has loaded nothing for more than {:g} s", load_timeout.count())};
    }
  }
  return FindBrokenLink();
}

// Silence from an idle peer means a broken link: a waiting rank sends keepalives to all of its peers, and a
// rank that has finished has sent all that it had to.
std::optional<int> Watchdog::Unheard(const Rank& rank, Seconds patience) const {
  const auto awaited = ranks_.find(rank.last.awaited_rank);
  const bool in_vain = rank.pending_replies > 0 && rank.not_waiting < heartbeat_timeout_ &&
                       rank.idle > patience && std::chrono::milliseconds(rank.last.silence_ms) > patience;
  if (!in_vain || awaited == ranks_.end() || awaited->second.idle <= patience) return std::nullopt;
  return awaited->first;
}

// Evicting either end of a broken link will do. The rank with the most broken links is the likelier fault.
// Ties go to the higher rank, which is further from the coordinator.
std::optional<Watchdog::Verdict> Watchdog::FindBrokenLink() const {
  if (std::ranges::none_of(
          ranks_, [&](const auto& entry) { return Unheard(entry.second, stall_timeout_).has_value(); })) {
    return std::nullopt;
  }
  struct Blame {
    int links = 0;
    int other_end = 0;
  };
  std::map<int, Blame> blame;
  for (const auto& [rank, state] : ranks_) {
    const std::optional<int> unheard = Unheard(state, stall_timeout_ / 2);
    if (!unheard) continue;
    // A peer that neither computes nor waits is stuck, and its own stall timeout is about to find it.
    if (ranks_.at(*unheard).stalled > stall_timeout_ / 2) return std::nullopt;
    blame[rank] = {blame[rank].links + 1, *unheard};
    blame[*unheard] = {blame[*unheard].links + 1, rank};
  }
  const auto [rank, worst] = *std::ranges::max_element(
      blame, {}, [](const auto& entry) { return std::pair(entry.second.links, entry.first); });
  return Verdict{rank, fmt::format("has lost its link to rank {}", worst.other_end)};
}

}  // namespace moiety
