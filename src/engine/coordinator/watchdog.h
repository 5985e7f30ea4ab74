#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>

#include "engine/coordinator/membership.h"
#include "engine/messages.h"

namespace moiety {

// Finds the ranks that have to go although their processes live: one that has fallen silent, one that beats
// but gets nowhere, and one end of a broken link. A rank that is merely slow is none of these.
class Watchdog {
 public:
  struct Verdict {
    int rank = 0;
    std::string reason;
  };

  explicit Watchdog(Seconds heartbeat_timeout);

  void Watch(int rank) { ranks_[rank] = {}; }
  void Forget(int rank) { ranks_.erase(rank); }

  // Notes any message. A local worker that is starting is watched from its first one on.
  void Hear(int rank) { ranks_[rank].silent = {}; }
  // A rank that waits in any but the live epoch has missed the end of its own, and does not count as waiting.
  void Hear(int rank, const Heartbeat& beat, std::optional<std::uint32_t> epoch);

  // Adds to the answers that the rank owes.
  void Owe(int rank, int answers);
  void ForgiveAll();
  void SetLoading(int rank, bool loading);

  // One at a time, since a rank that goes may clear the others.
  std::optional<Verdict> Tick(Seconds elapsed);

 private:
  struct Rank {
    Heartbeat last;
    int owed = 0;
    bool loading = false;
    // The time without
    Seconds silent{0};        // a message,
    Seconds stalled_load{0};  // a byte loaded, while it has a load,
    Seconds stalled{0};       // computing or waiting, while it owes an answer,
    Seconds idle{0};          // computing,
    Seconds not_waiting{0};   // and waiting.
  };

  // The rank that this one has been waiting for in vain, although that rank has had nothing else to do.
  std::optional<int> Unheard(const Rank& rank, Seconds patience) const;
  std::optional<Verdict> FindBrokenLink() const;

  Seconds heartbeat_timeout_;
  Seconds stall_timeout_;
  std::map<int, Rank> ranks_;
};

}  // namespace moiety
