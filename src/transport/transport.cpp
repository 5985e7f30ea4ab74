#include "transport/transport.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace moiety {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kForever = std::chrono::years(30);
constexpr auto kLinger = 2s;
// Offers are polled, at first this often.
constexpr auto kFirstMeetingSlice = 100us;

}  // namespace

Transport::Transport(int rank, int ranks, const TransportOptions& options)
    : rank_(rank), options_(options), links_(rank, ranks, options), pairings_(ranks), last_active_(ranks) {}

Transport::Transport(const ep::Group& group, const TransportOptions& options)
    : Transport(group.rank, group.size, options) {
  std::vector<int> everyone(ranks());
  std::iota(everyone.begin(), everyone.end(), 0);
  Handshake(group, everyone, options_, links_);
}

Transport::~Transport() {
  if (process_.forked()) std::ignore = links_.remote.release();
  if (!links_.remote || !options_.lingers) return;
  const Deadline deadline = Clock::now() + kLinger;
  for (int peer = 0; peer < ranks(); ++peer) {
    if (last_active_[peer] == 0 || links_.by_rank[peer] != links_.remote.get()) continue;
    for (int channel = 0; channel < kMaxChannels; ++channel) {
      links_.remote->Wait(
          peer, [&] { return IsReleasedBy(peer, channel); }, deadline);
    }
  }
}

void Transport::Connect(int peer, const ep::Group& group) {
  pairings_[peer] = Pairing(/*is_in_step=*/false);
  try {
    Handshake(group, {std::min(rank_, peer), std::max(rank_, peer)}, options_, links_);
  } catch (...) {
    Disconnect(peer);
    throw;
  }
}

void Transport::Disconnect(int peer) {
  links_.Disconnect(peer);
  last_active_[peer] = 0;
}

void Transport::Rejoin(int peer) {
  if (peer != rank_) pairings_[peer].Rejoin();
}

bool Transport::Meet(int channel, const ChannelOrder& order, const ep::Peers& peers) {
  RequireUsable(peers);
  next_channel_ = channel;
  for (int peer = 0; peer < ranks(); ++peer) {
    if (!pairings_[peer].rejoins() || peers.active[peer] == 0 || !IsConnected(peer)) continue;
    pairings_[peer].Open(Positions(order));
    PostOffer(peer);
    meeting_.push_back(peer);
  }
  if (meeting_.empty()) return true;
  // Ends the meeting, and returns whether no peer has declined.
  const auto adjourn = [&] {
    bool was_declined = false;
    for (const int peer : std::exchange(meeting_, {})) {
      was_declined |= pairings_[peer].was_declined();
      if (!pairings_[peer].is_open()) continue;
      pairings_[peer].Close();
      PostOffer(peer);
    }
    return !was_declined;
  };
  try {
    AwaitAll(peers, [&](int peer) { return !pairings_[peer].is_open(); });
  } catch (...) {
    adjourn();
    throw;
  }
  return adjourn();
}

ChannelPositions Transport::Positions(const ChannelOrder& order) const {
  ChannelPositions positions{.published = sequences_, .order = order, .next = next_channel_};
  for (int channel = 0; channel < kMaxChannels; ++channel) {
    if (released_[channel] < sequences_[channel]) positions.in_flight |= 1U << channel;
  }
  return positions;
}

void Transport::PostOffer(int peer) {
  links_.by_rank[peer]->Post(peer, pairings_[peer].offer(), pairings_[peer].numbering());
}

void Transport::Negotiate(const ep::Peers& peers) {
  const ChannelPositions own = Positions(kPlainOrder);
  for (int peer = 0; peer < ranks(); ++peer) {
    if (peer == rank_ || peers.active[peer] == 0 || !IsConnected(peer)) continue;
    Pairing& pairing = pairings_[peer];
    const RejoinOffer theirs = links_.by_rank[peer]->OfferFrom(peer);
    if (pairing.is_open() ? pairing.Advance(theirs) : pairing.Decline(theirs, own)) {
      PostOffer(peer);
    } else if (!pairing.is_open() && pairing.HasSkipped(theirs, own)) {
      peers.active[peer] = 0;
    }
  }
}

std::span<std::byte> Transport::Inbox(int channel, int peer) const {
  const std::byte* first = links_.by_rank[peer]->Inbox(peer, pairings_[peer].numbering().channels[channel]);
  return std::span(const_cast<std::byte*>(first), links_.facts[peer].channel_bytes);
}

Arrival Transport::Check(int peer, int channel) const {
  const Pairing& pairing = pairings_[peer];
  const std::optional theirs = pairing.Counterpart(channel, sequences_[channel]);
  return theirs ? links_.by_rank[peer]->Check(peer, pairing.numbering().channels[channel], *theirs)
                : Arrival::kMissed;
}

bool Transport::IsReleasedBy(int peer, int channel) const {
  const Pairing& pairing = pairings_[peer];
  const std::optional theirs = pairing.Counterpart(channel, sequences_[channel]);
  return !theirs || links_.by_rank[peer]->Released(peer, pairing.numbering().channels[channel]) >= *theirs;
}

void Transport::Acquire(int channel, const ep::Peers& peers) {
  AwaitAll(peers, [&](int peer) { return IsReleasedBy(peer, channel); });
  links_.local->Retract(channel);
  if (links_.remote) links_.remote->Retract(channel);
}

void Transport::Publish(int channel, const ep::Peers& peers, FillGatherList describe) {
  const std::span active = peers.active.first(ranks());
  next_channel_ = ChannelPositions::kNone;
  links_.local->Publish(channel, ++sequences_[channel], active, describe);
  if (links_.remote) links_.remote->Publish(channel, sequences_[channel], active, describe);
}

void Transport::Receive(int channel, const ep::Peers& peers, Arrival needed) {
  AwaitAll(peers, [&](int peer) { return Check(peer, channel) >= needed; });
  Confirm(channel, peers);
}

bool Transport::Confirm(int channel, const ep::Peers& peers) const {
  bool intact = true;
  for (int peer = 0; peer < ranks(); ++peer) {
    if (peers.active[peer] != 0 && Check(peer, channel) == Arrival::kMissed) {
      peers.active[peer] = 0;
      intact = false;
    }
  }
  return intact;
}

void Transport::Release(int channel) {
  released_[channel] = sequences_[channel];
  links_.local->Release(channel, sequences_[channel]);
  if (links_.remote) links_.remote->Release(channel, sequences_[channel]);
}

// Only whole messages are released: a peer takes a release to mean that it has nothing left to send.
void Transport::Discard(int channel, const ep::Peers& peers) {
  AwaitAll(peers, [&](int peer) { return Check(peer, channel) >= Arrival::kWhole; });
  Release(channel);
}

void Transport::SendKeepalive() {
  links_.local->SendKeepalive();
  if (links_.remote) links_.remote->SendKeepalive();
}

void Transport::RequireUsable(const ep::Peers& peers) const {
  if (process_.forked()) Fail("a buffer cannot be used in a forked child");
  if (Count(peers.active) < ranks()) {
    Fail<InvalidArgumentError>("the list of active ranks has {} entries for {} ranks", peers.active.size(),
                               ranks());
  }
}

// When a rank dies halfway through a send, some peers get its message and go on, and then wait for the
// others, who are still waiting for the dead rank. Heartbeats keep the ranks that went on from giving up on
// those that are behind.
void Transport::AwaitAll(const ep::Peers& peers, FunctionRef<bool(int peer)> done) {
  RequireUsable(peers);
  const Clock::duration timeout =
      peers.timeout && *peers.timeout < std::chrono::years(30) ? *peers.timeout : kForever;
  const Clock::duration longest = std::clamp<Clock::duration>(timeout / 4, 1ms, kLongestSlice);
  Clock::duration slice = meeting_.empty() ? longest : kFirstMeetingSlice;
  const Deadline start = Clock::now();
  std::vector<std::uint64_t> keepalives;  // Heartbeat counts by peer, read only once a wait proves long.

  for (int peer = 0; peer < ranks(); ++peer) {
    Link* link = links_.by_rank[peer];
    if (link == nullptr) peers.active[peer] = 0;
    const auto ready = [&] { return done(peer) || link->IsCorrupted(peer); };
    for (Deadline deadline = start + timeout; peers.active[peer] != 0 && !ready();) {
      if (link->Wait(peer, ready, std::min(deadline, Clock::now() + slice))) break;
      for (int other = Count(keepalives); other < ranks(); ++other) {
        keepalives.push_back(IsConnected(other) ? links_.by_rank[other]->Keepalives(other) : 0);
      }
      SendKeepalive();
      if (const std::uint64_t count = link->Keepalives(peer); count != keepalives[peer]) {
        keepalives[peer] = count;
        deadline = std::min(Clock::now() + timeout, start + 3 * timeout);
      }
      awaited_ = peer;
      Negotiate(peers);
      slice = std::min(slice + slice / 2, longest);
      if (Clock::now() >= deadline && !ready()) peers.active[peer] = 0;
      if (peers.on_idle) peers.on_idle();
    }
    if (IsCorrupted(peer)) peers.active[peer] = 0;
    last_active_[peer] = peers.active[peer];
  }
}

}  // namespace moiety
