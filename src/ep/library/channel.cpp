#include "ep/library/channel.h"

#include <utility>

#include "ep/library/checks.h"

namespace moiety::ep {

void Channel::Acquire(std::string_view operation, const Peers& peers) {
  if (taken_ && !state_.expired()) RefuseOneTooMany(operation);
  if (taken_) Discard(peers);
  transport_->Acquire(index_, peers);
}

void Channel::Publish(std::weak_ptr<const void> state, const Peers& peers, FillGatherList describe) {
  transport_->Publish(index_, peers, describe);
  state_ = std::move(state);
  taken_ = true;
}

void Channel::Discard(const Peers& peers) {
  transport_->Discard(index_, peers);
  taken_ = false;
}

void Channel::Read(Arrival needed, const Peers& peers, FunctionRef<void()> read) {
  transport_->Receive(index_, peers, needed);
  // A message starts with small tables that are read one after the other. Prefetching overlaps their cache
  // misses.
  for (int peer = 0; peer < transport_->ranks(); ++peer) {
    if (peers.active[peer] == 0) continue;
    const std::byte* start = Inbox(peer).data();
    for (int line = 0; line < 2048; line += 64) __builtin_prefetch(start + line);
  }
  for (bool intact = false; !intact;) {
    try {
      read();
      intact = transport_->Confirm(index_, peers);
    } catch (const Error& error) {
      if (!transport_->Confirm(index_, peers)) continue;
      if (dynamic_cast<const MismatchedCallError*>(&error) != nullptr) Discard(peers);
      throw;
    }
  }
  if (needed != Arrival::kWhole) return;
  transport_->Release(index_);
  taken_ = false;
}

}  // namespace moiety::ep
