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
// is cleared. Two ranks that have made calls without each other get back in step by Rejoin and Meet. For one
// thread at a time.
class Transport {
 public:
  // The longest time between two calls of `on_idle`.
  static constexpr std::chrono::milliseconds kLongestSlice{50};

  Transport(const ep::Group& group, const TransportOptions& options);
  // Starts with no peers: Connect adds them.
  Transport(int rank, int ranks, const TransportOptions& options);
  ~Transport();

  // Connects with one peer, which makes the same call. The two rejoin. The transport may be used while the
  // group's all_gather waits.
  void Connect(int peer, const ep::Group& group);
  void Disconnect(int peer);
  // Has the next Meet in which the peer is active get in step with it.
  void Rejoin(int peer);
  // Gets in step with the active peers that this rank rejoins, before it publishes on `channel`. With a peer
  // that rejoins too, the next messages of the two belong together, on the channels at the same places of
  // `order`. With one that declines, nothing changes. Returns whether none has declined.
  bool Meet(int channel, const ChannelOrder& order, const ep::Peers& peers);
  // Returns whether the peer's messages come on the same channels as this rank's own.
  bool HasSameChannels(int peer) const { return pairings_[peer].numbering().channels == kPlainOrder; }

  int rank() const { return rank_; }
  int ranks() const { return static_cast<int>(links_.by_rank.size()); }
  bool IsConnected(int peer) const { return links_.by_rank[peer] != nullptr; }
  // Returns whether the peer reads this rank's outbox itself, and so needs no gather list.
  bool ReadsInPlace(int peer) const { return links_.by_rank[peer] == links_.local.get(); }
  const std::string& note(int peer) const { return links_.facts[peer].note; }
  const std::string& host(int peer) const { return links_.facts[peer].host; }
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
  // Releases the peers' messages unread, once they have arrived.
  void Discard(int channel, const ep::Peers& peers);

  // Sends a keepalive to the peers. A waiting rank does so by itself.
  void SendKeepalive();
  // Returns a count that rises with each sign of life from the peer.
  std::uint64_t Keepalives(int peer) const { return links_.by_rank[peer]->Keepalives(peer); }
  // Returns the peer that is being waited for. Valid within `on_idle`.
  int awaited() const { return awaited_; }

 private:
  Arrival Check(int peer, int channel) const;
  bool IsReleasedBy(int peer, int channel) const;
  ChannelPositions Positions(const ChannelOrder& order) const;
  void PostOffer(int peer);
  // Takes this rank's open offers a step further, and answers those of the other active peers.
  void Negotiate(const ep::Peers& peers);
  void RequireUsable(const ep::Peers& peers) const;
  // Waits until done(peer) for each active peer, and clears those that fall silent first, or whose link is
  // corrupted.
  void AwaitAll(const ep::Peers& peers, FunctionRef<bool(int peer)> done);

  int rank_;
  TransportOptions options_;
  int awaited_ = 0;
  ForkCheck process_;
  Links links_;
  std::vector<Pairing> pairings_;                        // By rank.
  std::vector<int> meeting_;                             // The peers of the Meet that is running.
  std::uint8_t next_channel_ = ChannelPositions::kNone;  // From Meet to Publish.
  // By channel: the number of the latest message that this rank has published, and has released.
  std::array<SequenceNumber, kMaxChannels> sequences_{};
  std::array<SequenceNumber, kMaxChannels> released_{};
  std::vector<std::int32_t> last_active_;
};

}  // namespace moiety
