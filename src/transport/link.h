#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/function_ref.h"
#include "base/futex.h"
#include "base/tensor.h"
#include "transport/pairing.h"

namespace moiety {

// A list of the byte ranges of an outbox that one peer needs.
class GatherList {
 public:
  struct Extent {
    std::int64_t offset;
    std::int64_t bytes;

    std::int64_t end() const { return offset + bytes; }
  };

  void Reset(const std::byte* outbox) {
    outbox_ = outbox;
    extents_.clear();
    head_extents_ = 0;
  }

  void Add(const void* first, std::int64_t bytes) {
    const std::int64_t offset = static_cast<const std::byte*>(first) - outbox_;
    if (extents_.size() > head_extents_ && extents_.back().end() == offset) {
      extents_.back().bytes += bytes;
    } else if (bytes > 0) {
      extents_.push_back({offset, bytes});
    }
  }

  template <class T>
  void Add(std::span<T> items) {
    Add(items.data(), items.size_bytes());
  }
  template <class T>
  void Add(DeviceSpan<T> items) {
    Add(items.address(), items.size() * sizeof(T));
  }
  // Adds a tensor's rows, which must be contiguous.
  void Add(Tensor rows) { Add(rows.address(), rows.rows() * RowBytes(rows.dtype(), rows.cols())); }

  // What has been added so far is the head, which a reader can wait for on its own.
  void EndHead() { head_extents_ = extents_.size(); }

  std::span<const Extent> head() const { return std::span(extents_).first(head_extents_); }
  std::span<const Extent> body() const { return std::span(extents_).subspan(head_extents_); }

 private:
  const std::byte* outbox_ = nullptr;
  std::vector<Extent> extents_;
  std::size_t head_extents_ = 0;
};

// A callback that lists the bytes of a message that `peer` needs.
using FillGatherList = FunctionRef<void(int peer, GatherList& gather_list)>;

// How much of a peer's message has arrived.
enum class Arrival {
  kPending,
  kHead,
  kWhole,
  kMissed,  // The peer left this rank out, or has gone on to a later message.
};

// One way of reaching some of the peers: shared memory or UCX. A link never waits except in Wait, and decides
// nothing about who is alive: Transport does both. Wherever a call names a peer, the channel and the sequence
// number are that peer's.
class Link {
 public:
  virtual ~Link() = default;

  // Returns the peer's outbox, or a copy in which the bytes meant for this rank lie at the same offsets.
  virtual const std::byte* Inbox(int peer, int channel) const = 0;

  // Withdraws this rank's message, because its outbox is about to be overwritten whether or not all peers
  // have released it.
  virtual void Retract(int channel) = 0;
  // Sends the message to the link's active peers. The inactive ones learn that they were left out.
  virtual void Publish(int channel, SequenceNumber sequence, std::span<const std::int32_t> active,
                       FillGatherList describe) = 0;
  // Tells the peers that this rank has finished reading their messages of this number.
  virtual void Release(int channel, SequenceNumber sequence) = 0;
  // Sends a keepalive, which tells the peers that this rank is alive and waiting.
  virtual void SendKeepalive() = 0;
  // Makes `offer` this rank's offer to the peer, and expects the peer's messages under `numbering`.
  virtual void Post(int peer, const RejoinOffer& offer, const Numbering& numbering) = 0;

  // Returns the latest offer of the peer's that has arrived.
  virtual RejoinOffer OfferFrom(int peer) = 0;
  virtual Arrival Check(int peer, int channel, SequenceNumber sequence) const = 0;
  // Returns the number of the last message that the peer has finished reading.
  virtual SequenceNumber Released(int peer, int channel) const = 0;
  // Returns a count that rises with each sign of life from the peer.
  virtual std::uint64_t Keepalives(int peer) const = 0;

  // Returns whether a message from the peer has failed its checksum. That message was dropped, so nothing
  // that is awaited from the peer is sure to come any more.
  virtual bool IsCorrupted(int /*peer*/) const { return false; }

  // Waits until `ready`, which may depend only on Check, Released, Keepalives and IsCorrupted for this peer.
  // Returns whether it came true by the deadline.
  virtual bool Wait(int peer, FunctionRef<bool()> ready, Deadline deadline) = 0;
};

}  // namespace moiety
