#include "transport/pairing.h"

#include "base/random.h"

namespace moiety {

void Pairing::Set(RejoinOffer::State state, std::uint64_t answers) {
  ++offer_.version;
  offer_.state = state;
  offer_.answers = answers;
}

void Pairing::Open(const ChannelPositions& own) {
  offer_.id = RandomBits() | 1;
  offer_.positions = own;
  Set(RejoinOffer::State::kOpen, 0);
}

bool Pairing::Advance(const RejoinOffer& theirs) {
  using enum RejoinOffer::State;
  const bool is_answer = theirs.answers == offer_.id;
  if (is_answer && theirs.state == kDeclined && is_in_step_) {
    rejoins_ = false;
    Withdraw();
    return true;
  }
  if (theirs.state != kOpen && !(is_answer && theirs.state == kAgreed)) return false;
  if (!is_answer && offer_.answers == theirs.id) return false;
  // The peer may send as soon as it sees the answer, so the numbering is adopted before the agreement is
  // certain. If the peer never answers, neither the old numbering nor the new one is used.
  if (offer_.answers != theirs.id) Adopt(theirs.positions);
  is_in_step_ = is_answer;
  rejoins_ = !is_answer;
  Set(is_answer ? kAgreed : kOpen, theirs.id);
  return true;
}

void Pairing::Adopt(const ChannelPositions& theirs) {
  const ChannelPositions& own = offer_.positions;
  Numbering next;
  for (int i = 0; i < kMaxChannels; ++i) {
    const int channel = own.order[i];
    next.channels[channel] = theirs.order[i] % kMaxChannels;
    next.shifts[channel] = theirs.published[next.channels[channel]] - own.published[channel];
  }
  const bool were_in_step = next.channels == numbering_.channels && next.shifts == numbering_.shifts;
  for (int channel = 0; channel < kMaxChannels; ++channel) {
    const bool is_shared = (own.in_flight >> channel & theirs.in_flight >> next.channels[channel] & 1) != 0;
    next.firsts[channel] = own.published[channel] + (were_in_step && is_shared ? 0 : 1);
  }
  numbering_ = next;
}

bool Pairing::Decline(const RejoinOffer& theirs, const ChannelPositions& own) {
  if (theirs.state != RejoinOffer::State::kOpen || theirs.id == offer_.answers || !is_in_step_) return false;
  // A peer that is ahead has gone on without this rank, which will find that out and may be told to rejoin.
  for (int channel = 0; channel < kMaxChannels; ++channel) {
    const SequenceNumber level = own.published[channel] + numbering_.shifts[channel];
    if (theirs.positions.published[numbering_.channels[channel]] > level) return false;
  }
  Set(RejoinOffer::State::kDeclined, theirs.id);
  return true;
}

}  // namespace moiety
