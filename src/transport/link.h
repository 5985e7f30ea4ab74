#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/function_ref.h"
#include "base/futex.h"
#include "base/tensor.h"

namespace moiety {

inline constexpr int kMaxChannels = 4;

// Numbers a channel's messages, from 1.
using SequenceNumber = std::uint64_t;

// The bytes of an outbox that one peer needs.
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
  // Rows that follow each other without a gap.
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

using FillGatherList = FunctionRef<void(int peer, GatherList& gather_list)>;

enum class Arrival {
  kPending,
  kHead,
  kWhole,
  kMissed,  // The peer left this rank out, or has gone on to a later message.
};

// One way of reaching some of the peers. A link never waits except in Wait, and decides nothing about who
// is alive: Transport does both.
class Link {
 public:
  virtual ~Link() = default;

  // The peer's outbox, or a copy in which its parcel for this rank lies at the same offsets.
  virtual const std::byte* Inbox(int peer, int channel) const = 0;

  // This rank is about to overwrite its outbox, whether or not all have released it.
  virtual void Retract(int channel) = 0;
  // The message is for the link's peers that are active. The others learn that they were left out.
  virtual void Publish(int channel, SequenceNumber sequence, std::span<const std::int32_t> active,
                       FillGatherList describe) = 0;
  virtual void Release(int channel, SequenceNumber sequence) = 0;
  // Tells the peers that this rank is alive and waiting.
  virtual void Pulse() = 0;

  virtual Arrival Check(int peer, int channel, SequenceNumber sequence) const = 0;
  virtual SequenceNumber Released(int peer, int channel) const = 0;
  virtual std::uint64_t Pulses(int peer) const = 0;

  // Waits until `ready`, which depends only on the three above for this peer. Returns whether it came true.
  virtual bool Wait(int peer, FunctionRef<bool()> ready, Deadline deadline) = 0;
};

}  // namespace moiety
