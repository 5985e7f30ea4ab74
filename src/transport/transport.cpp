#include "transport/transport.h"

#include <algorithm>
#include <tuple>

#include "base/arithmetic.h"
#include "base/error.h"

namespace moiety {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kForever = std::chrono::years(30);
constexpr auto kLinger = 2s;

}  // namespace

Transport::Transport(const ep::Group& group, const TransportOptions& options)
    : rank_(group.rank),
      lingers_(options.lingers),
      links_(Handshake(group, options)),
      last_active_(group.size) {}

Transport::~Transport() {
  if (process_.forked()) std::ignore = links_.remote.release();
  if (!links_.remote || !lingers_) return;
  const Deadline deadline = Clock::now() + kLinger;
  for (int peer = 0; peer < ranks(); ++peer) {
    if (last_active_[peer] == 0 || links_.by_rank[peer] != links_.remote.get()) continue;
    for (int channel = 0; channel < kMaxChannels; ++channel) {
      links_.remote->Wait(
          peer, [&] { return links_.remote->Released(peer, channel) >= sequences_[channel]; }, deadline);
    }
  }
}

std::span<std::byte> Transport::Inbox(int channel, int peer) const {
  return std::span(const_cast<std::byte*>(links_.by_rank[peer]->Inbox(peer, channel)),
                   links_.channel_bytes[peer]);
}

void Transport::Acquire(int channel, const ep::Peers& peers) {
  AwaitAll(peers,
           [&](int peer) { return links_.by_rank[peer]->Released(peer, channel) >= sequences_[channel]; });
  links_.local->Retract(channel);
  if (links_.remote) links_.remote->Retract(channel);
}

void Transport::Publish(int channel, const ep::Peers& peers, FillGatherList describe) {
  const std::span active = peers.active.first(ranks());
  links_.local->Publish(channel, ++sequences_[channel], active, describe);
  if (links_.remote) links_.remote->Publish(channel, sequences_[channel], active, describe);
}

void Transport::Receive(int channel, const ep::Peers& peers, Arrival needed) {
  AwaitAll(peers, [&](int peer) {
    return links_.by_rank[peer]->Check(peer, channel, sequences_[channel]) >= needed;
  });
  Confirm(channel, peers);
}

bool Transport::Confirm(int channel, const ep::Peers& peers) const {
  bool intact = true;
  for (int peer = 0; peer < ranks(); ++peer) {
    if (peers.active[peer] != 0 &&
        links_.by_rank[peer]->Check(peer, channel, sequences_[channel]) == Arrival::kMissed) {
      peers.active[peer] = 0;
      intact = false;
    }
  }
  return intact;
}

void Transport::Release(int channel) {
  links_.local->Release(channel, sequences_[channel]);
  if (links_.remote) links_.remote->Release(channel, sequences_[channel]);
}

void Transport::SendKeepalive() {
  links_.local->SendKeepalive();
  if (links_.remote) links_.remote->SendKeepalive();
}

// When a rank dies halfway through a send, some peers get its message and go on, and then wait for the
// others, who are still waiting for the dead rank. Heartbeats keep the ranks that went on from giving up on
// those that are behind.
void Transport::AwaitAll(const ep::Peers& peers, FunctionRef<bool(int peer)> done) {
  if (process_.forked()) Fail("a buffer cannot be used in a forked child");
  if (Count(peers.active) < ranks()) {
    Fail<InvalidArgumentError>("the list of active ranks has {} entries for {} ranks", peers.active.size(),
                               ranks());
  }
  const Clock::duration timeout =
      peers.timeout && *peers.timeout < std::chrono::years(30) ? *peers.timeout : kForever;
  const Clock::duration slice = std::clamp<Clock::duration>(timeout / 4, 1ms, kLongestSlice);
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
      if (Clock::now() >= deadline) peers.active[peer] = 0;
      awaited_ = peer;
      if (peers.on_idle) peers.on_idle();
    }
    if (IsCorrupted(peer)) peers.active[peer] = 0;
    last_active_[peer] = peers.active[peer];
  }
}

}  // namespace moiety
