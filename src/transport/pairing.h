#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>

namespace moiety {

inline constexpr int kMaxChannels = 4;

// The number of a message on its channel, counted from 1.
using SequenceNumber = std::uint64_t;

// The channels, in an order that means the same to all ranks, such as that of their next use.
using ChannelOrder = std::array<std::uint8_t, kMaxChannels>;
inline constexpr ChannelOrder kPlainOrder = {0, 1, 2, 3};

// How far a rank has come on each channel.
struct ChannelPositions {
  static constexpr std::uint8_t kNone = kMaxChannels;

  std::array<SequenceNumber, kMaxChannels> published{};
  ChannelOrder order = kPlainOrder;
  std::uint16_t in_flight = 0;  // A bit for each channel whose exchange the rank has not released.
  std::uint8_t next = kNone;    // The channel of the call that the rank has begun, and not yet published.
  bool is_in_step = true;       // Whether the rank has a numbering for the peer to go on under.
};

// Returns the order of the next calls of a buffer whose dispatches take turns on the first two channels, and
// whose combines on the others.
constexpr ChannelOrder OrderAfter(std::uint64_t dispatches, std::uint64_t combines) {
  ChannelOrder order = kPlainOrder;
  if (dispatches % 2 != 0) std::swap(order[0], order[1]);
  if (combines % 2 != 0) std::swap(order[2], order[3]);
  return order;
}

// The channel and number of the peer's message that belongs with each of this rank's. They are the same as
// this rank's own until one of the two has made calls without the other.
struct Numbering {
  ChannelOrder channels = kPlainOrder;
  std::array<SequenceNumber, kMaxChannels> shifts{};  // Added modulo 2^64.
  std::array<SequenceNumber, kMaxChannels> firsts{};  // This rank's earlier messages have no counterpart.
};

// What a rank last told one peer about getting back in step. It is state and not an event, so it can be sent
// any number of times.
struct RejoinOffer {
  std::uint64_t version = 0;  // Rises with each change.
  // The offer that is open, or 0: the rank waits at `positions`. Ids are random, so that no answer to another
  // process's offer fits.
  std::uint64_t id = 0;
  ChannelPositions positions;
  // Ids of the peer's offers. The last two outlast this rank's next offer, since the peer may look late.
  std::uint64_t adopted = 0;   // The one whose numbering the open offer has taken up.
  std::uint64_t agreed = 0;    // The last under whose numbering the rank has gone on.
  std::uint64_t declined = 0;  // The last that the rank has answered by going on under the old numbering.
};

// The numbering between this rank and one peer, and the agreement on a new one. The numbering changes only if
// both were told to rejoin: a rank that is merely late would otherwise get the rows of another step.
// Pairing does no I/O. The methods that return true have changed `offer`, which must then reach the peer.
class Pairing {
 public:
  // A peer that has joined later has no numbering until the two have agreed on one.
  explicit Pairing(bool is_in_step = true) : is_in_step_(is_in_step), rejoins_(!is_in_step) {}

  const RejoinOffer& offer() const { return offer_; }
  const Numbering& numbering() const { return numbering_; }
  bool rejoins() const { return rejoins_; }
  bool is_open() const { return offer_.id != 0; }
  bool was_declined() const { return was_declined_; }

  // Returns the number of the peer's counterpart to a message of this rank, if it has one.
  std::optional<SequenceNumber> Counterpart(int channel, SequenceNumber sequence) const {
    if (!is_in_step_ || sequence < numbering_.firsts[channel]) return std::nullopt;
    return sequence + numbering_.shifts[channel];
  }

  void Rejoin() { rejoins_ = true; }
  void Open(const ChannelPositions& own);
  // Takes an open offer a step further, given the peer's.
  bool Advance(const RejoinOffer& theirs);
  // Answers a peer's offer if it is for a call that this rank has begun without rejoining.
  bool Decline(const RejoinOffer& theirs, const ChannelPositions& own);
  // Returns whether an offer that cannot be declined shows that the peer has skipped a call of this
  // rank's. It is then no use waiting for the peer.
  bool HasSkipped(const RejoinOffer& theirs, const ChannelPositions& own) const;
  void Close();

 private:
  // Returns whether the peer's offer is open and unanswered, and the two have a numbering to compare by.
  bool IsComparable(const RejoinOffer& theirs) const;
  // Returns by how many messages this rank is ahead of the peer on one of its own channels.
  std::int64_t Lead(int channel, const ChannelPositions& own, const ChannelPositions& theirs) const;
  void Adopt(const ChannelPositions& theirs);

  Numbering numbering_;
  RejoinOffer offer_;
  bool is_in_step_;
  bool rejoins_;
  bool was_declined_ = false;
};

}  // namespace moiety
