#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/fork.h"
#include "moiety/group.h"
#include "transport/handshake.h"

namespace moiety {

// An all-to-all byte transport between the ranks of a group. A channel carries one exchange at a time, in
// which every rank publishes one message and reads everyone's, its own included. All ranks go through the
// same cycle:
//
//   Acquire, write the outbox, Publish, Receive, read the inboxes, Confirm, Release.
//
// A peer's message lies in its inbox at the offsets that it had in the outbox, whatever link it came over.
// Outboxes and inboxes keep their addresses. A lost peer is never an exception: its entry in `peers.active`
// is cleared. For one thread at a time.
class Transport {
 public:
  // The longest time between two calls of `on_idle`.
  static constexpr std::chrono::milliseconds kLongestSlice{50};

  Transport(const ep::Group& group, const TransportOptions& options);
  ~Transport();

  int rank() const { return rank_; }
  int ranks() const { return static_cast<int>(links_.by_rank.size()); }
  bool IsConnected(int peer) const { return links_.by_rank[peer] != nullptr; }
  // Returns whether the peer reads this rank's outbox itself, and so needs no gather list.
  bool ReadsInPlace(int peer) const { return links_.by_rank[peer] == links_.local.get(); }
  const std::string& note(int peer) const { return links_.notes[peer]; }
  // Returns whether a message from the peer has failed its checksum. From then on, the peer counts as lost.
  bool IsCorrupted(int peer) const { return IsConnected(peer) && links_.by_rank[peer]->IsCorrupted(peer); }
  bool IsDistant(int peer) const { return links_.local->IsDistant(peer); }

  std::span<std::byte> Outbox(int channel) const { return Inbox(channel, rank_); }
  // Returns the memory that holds the peer's message. Another rank's inbox may only be read.
  std::span<std::byte> Inbox(int channel, int peer) const;
  // Returns an owner that keeps the outboxes' memory valid after this object has gone.
  std::shared_ptr<const void> memory() const { return links_.local->memory(); }

  // Waits until the active peers have released this rank's previous message. May be repeated.
  void Acquire(int channel, const ep::Peers& peers);
  void Publish(int channel, const ep::Peers& peers, FillGatherList describe);
  // Waits for the active peers' messages, or only for their heads. May be repeated.
  void Receive(int channel, const ep::Peers& peers, Arrival needed = Arrival::kWhole);
  // Checks that the messages were not overwritten while they were read: a peer that has given up on this rank
  // does so without waiting. Clears such peers, and returns whether there were none; otherwise the messages
  // must be read again without them.
  bool Confirm(int channel, const ep::Peers& peers) const;
  void Release(int channel);

  // Sends a keepalive to the peers. A waiting rank does so by itself.
  void SendKeepalive();
  // Returns a count that rises with each sign of life from the peer.
  std::uint64_t Keepalives(int peer) const { return links_.by_rank[peer]->Keepalives(peer); }
  // Returns the peer that is being waited for. Valid within `on_idle`.
  int awaited() const { return awaited_; }

 private:
  // Waits until done(peer) for each active peer, and clears those that fall silent first, or whose link is
  // corrupted.
  void AwaitAll(const ep::Peers& peers, FunctionRef<bool(int peer)> done);

  int rank_;
  bool lingers_;
  int awaited_ = 0;
  ForkCheck process_;
  Links links_;
  // By channel: the number of the latest message that this rank published.
  SequenceNumber sequences_[kMaxChannels] = {};
  std::vector<std::int32_t> last_active_;
};

}  // namespace moiety
