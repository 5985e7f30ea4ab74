#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>

#include "engine/coordinator/membership.h"
#include "engine/messages.h"

namespace moiety {

// The failure detector for ranks whose processes still live. It finds a rank that has fallen silent, one that
// sends heartbeats but makes no progress, and one end of a broken link. A rank that is merely slow is none of
// these.
class Watchdog {
 public:
  // A rank to evict. `reason` completes "rank N ...".
  struct Verdict {
    int rank = 0;
    std::string reason;
  };

  explicit Watchdog(Seconds heartbeat_timeout);

  void Watch(int rank) { ranks_[rank] = {}; }
  void Forget(int rank) {
    ranks_.erase(rank);
    corruptions_.clear();
  }

  // Notes any message. A worker that is starting is watched from its first one on.
  void Hear(int rank) { ranks_[rank].silent = {}; }
  // Notes a heartbeat. `epoch` is the live one, if the rank is in it. A rank that waits in any other epoch
  // has missed the end of its own, and does not count as waiting.
  void Hear(int rank, const Heartbeat& beat, std::optional<std::uint32_t> epoch);

  // Adds to the number of replies that the rank owes. A negative number notes that replies have come.
  void AddPendingReplies(int rank, int count);
  // Clears the replies that all ranks owe, when their epoch is abandoned.
  void ClearPendingReplies();
  void SetLoading(int rank, bool loading);

  // Notes a message between two ranks that has failed its checksum. Returns a verdict if that keeps
  // happening.
  std::optional<Verdict> NoteCorruption(int sender, int receiver);
  // Notes that a step has committed, which shows that all links work.
  void NoteCommit() { corruptions_.clear(); }

  // Advances the timers. Returns at most one verdict, since evicting one rank may unblock the others.
  std::optional<Verdict> Tick(Seconds elapsed);

 private:
  // One rank's latest heartbeat, and its timers.
  struct Rank {
    Heartbeat last;
    int pending_replies = 0;
    bool loading = false;
    Seconds silent{0};        // Time without a message.
    Seconds stalled_load{0};  // Time without a byte loaded, during a load.
    Seconds stalled{0};       // Time without computing or waiting, while a reply is pending.
    Seconds idle{0};          // Time without computing.
    Seconds not_waiting{0};   // Time without waiting for a peer.
  };

  // Returns the peer for which `rank` has waited longer than `patience`, although that peer was idle too.
  std::optional<int> Unheard(const Rank& rank, Seconds patience) const;
  std::optional<Verdict> FindBrokenLink() const;

  Seconds heartbeat_timeout_;
  Seconds stall_timeout_;
  std::map<int, Rank> ranks_;
  std::map<int, int> corruptions_;  // By rank: those that it sent or received since the last commit.
};

}  // namespace moiety
