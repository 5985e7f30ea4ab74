#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "moiety/error.h"

/// Groups of ranks: how they find each other, and how long a call waits for them.

namespace moiety::ep {

inline constexpr int kMaxRanks = 1024;

/// A set of ranks, and the all-gather by which they find each other. It carries a few small messages at
/// start, and no rows.
struct Group {
  int rank = 0;
  int size = 1;

  /// Returns every rank's message, by rank. Only the ranks in `expected` call it. The message of a rank that
  /// does not show up may be an empty string. A group of one rank needs no `all_gather`.
  std::function<std::vector<std::string>(const std::string& message, std::span<const int> expected)>
      all_gather;

  /// A host that all ranks reach. Between hosts, TCP uses the network that leads there. May be empty.
  std::string meeting_host;

  std::vector<std::string> Gather(const std::string& message, std::span<const int> expected) const {
    return size == 1 ? std::vector{message} : all_gather(message, expected);
  }
};

/// Returns a group that meets at "HOST:PORT". For each all-gather, whichever rank on that host comes first
/// listens there and waits up to `timeout` for the others. Nothing is kept in between, so any rank can be
/// replaced. `on_idle` is called about every 50 ms of waiting, and an exception from it ends the call.
Group Rendezvous(const std::string& address, int rank, int size,
                 std::chrono::milliseconds timeout = std::chrono::seconds(60),
                 std::function<void()> on_idle = {});

/// The ranks that take part in a call, and how long it waits for them.
struct Peers {
  /// By rank; nonzero is active. A call clears the entry of a rank that it gives up on, and uses nothing from
  /// a rank whose entry is 0.
  std::span<std::int32_t> active;

  /// How long a rank may be silent. Unset waits for ever. A rank that is itself waiting for another is not
  /// silent, and gets up to three times as long.
  std::optional<std::chrono::microseconds> timeout = std::chrono::seconds(100);

  /// Called about every 50 ms of waiting. An exception from it ends the call.
  std::function<void()> on_idle;
};

}  // namespace moiety::ep
