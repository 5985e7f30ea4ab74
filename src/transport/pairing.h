#pragma once

#include <array>
#include <cstdint>
#include <optional>

namespace moiety {

inline constexpr int kMaxChannels = 4;

// The number of a message on its channel, counted from 1.
using SequenceNumber = std::uint64_t;

// The channels, in an order that means the same to all ranks, such as that of their next use.
using ChannelOrder = std::array<std::uint8_t, kMaxChannels>;
inline constexpr ChannelOrder kPlainOrder = {0, 1, 2, 3};

// How far a rank has come on each channel.
struct ChannelPositions {
  std::array<SequenceNumber, kMaxChannels> published{};
  ChannelOrder order = kPlainOrder;
  std::uint32_t in_flight = 0;  // A bit for each channel whose exchange the rank has not released.
};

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
  enum class State : std::uint64_t {
    kNone,
    kOpen,      // The rank waits at `positions` for the peer's offer.
    kAgreed,    // The rank has gone on, under the numbering of the two offers.
    kDeclined,  // The rank was not told to rejoin, and waits for the peer under the old numbering.
  };

  std::uint64_t version = 0;  // Rises with each change.
  std::uint64_t id = 0;       // Random, so that no answer to another process's offer fits.
  std::uint64_t answers = 0;  // The id of the peer's offer that the rank has taken up or declined.
  ChannelPositions positions;
  State state = State::kNone;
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
  bool is_open() const { return offer_.state == RejoinOffer::State::kOpen; }

  // Returns the number of the peer's counterpart to a message of this rank, if it has one.
  std::optional<SequenceNumber> Counterpart(int channel, SequenceNumber sequence) const {
    if (!is_in_step_ || sequence < numbering_.firsts[channel]) return std::nullopt;
    return sequence + numbering_.shifts[channel];
  }

  void Rejoin() { rejoins_ = true; }
  void Open(const ChannelPositions& own);
  // Takes an open offer a step further, given the peer's.
  bool Advance(const RejoinOffer& theirs);
  // Answers the open offer of a peer that this rank is waiting for, so that the two go on as they were.
  bool Decline(const RejoinOffer& theirs, const ChannelPositions& own);
  void Withdraw() { Set(RejoinOffer::State::kNone, 0); }

 private:
  void Set(RejoinOffer::State state, std::uint64_t answers);
  void Adopt(const ChannelPositions& theirs);

  Numbering numbering_;
  RejoinOffer offer_;
  bool is_in_step_;
  bool rejoins_;
};

}  // namespace moiety
