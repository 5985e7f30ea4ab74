#pragma once

#include <atomic>
#include <memory>
#include <string_view>

#include "ep/library/rows.h"
#include "transport/transport.h"

namespace moiety::ep {

// The error thrown while reading messages when the ranks did not make the same call. Every rank sees the head
// of every message, so all throw it, and they stay in step.
class MismatchedCallError : public InvalidArgumentError {
 public:
  using InvalidArgumentError::InvalidArgumentError;
};

// A channel of the transport, and the one operation that may be in flight on it.
class Channel {
 public:
  Channel(Transport& transport, int channel) : transport_(&transport), index_(channel) {}

  Transport& transport() const { return *transport_; }
  Bytes Outbox() const { return transport_->Outbox(index_); }
  Bytes Inbox(int peer) const { return transport_->Inbox(index_, peer); }

  // Copies rows into the outbox. `distant` is whether a core that shares no cache with this one reads them
  // there.
  static void Write(const void* source, std::int64_t bytes, void* target, bool distant) {
    (distant ? Kernels().stream : Kernels().copy)(source, bytes, target);
  }

  // Makes the outbox safe to write. `operation` is a word for the error if the channel is taken.
  void Acquire(std::string_view operation, const Peers& peers);
  // Sends the outbox's message. The channel is then taken until Read has had the whole messages, or until the
  // operation's `state` has been destroyed.
  void Publish(std::weak_ptr<const void> state, const Peers& peers, FillGatherList describe);
  bool IsHeldBy(const void* state) const { return taken_ && state_.lock().get() == state; }

  // Calls `read` on the active peers' messages, and again whenever one of them was overwritten meanwhile.
  // So `read` must check whatever it uses as an index.
  void Read(Arrival needed, const Peers& peers, FunctionRef<void()> read);

 private:
  void Discard(const Peers& peers);

  Transport* transport_;
  int index_;
  bool taken_ = false;
  std::weak_ptr<const void> state_;
};

// Reads a peer's memory once, so that the value that is checked is the value that is used.
template <class T>
T Snapshot(const T& shared) {
  T copy;
  std::memcpy(&copy, &shared, sizeof(T));
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return copy;
}

}  // namespace moiety::ep
