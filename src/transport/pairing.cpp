#include "transport/pairing.h"

#include <algorithm>

#include "base/random.h"

namespace moiety {

namespace {

// Returns which of a rank's channels, in its own order, its next call is on.
std::ptrdiff_t PlaceOfNext(const ChannelPositions& positions) {
  return std::ranges::find(positions.order, positions.next) - positions.order.begin();
}

}  // namespace

void Pairing::Open(const ChannelPositions& own) {
  ++offer_.version;
  offer_.id = RandomBits() | 1;
  offer_.positions = own;
  offer_.positions.is_in_step = is_in_step_;
  was_declined_ = false;
}

void Pairing::Close() {
  ++offer_.version;
  offer_.id = offer_.adopted = 0;
}

bool Pairing::Advance(const RejoinOffer& theirs) {
  const std::uint64_t version = offer_.version;
  const bool is_new = theirs.id != 0 && theirs.id != offer_.adopted && theirs.id != offer_.agreed &&
                      theirs.id != offer_.declined;
  const bool is_settled = theirs.agreed == offer_.id || theirs.declined == offer_.id;
  if (is_new && !is_settled && PlaceOfNext(theirs.positions) == PlaceOfNext(offer_.positions)) {
    // The peer may send as soon as it sees this, so the numbering is adopted before the agreement is certain.
    // If the peer never answers, neither the old numbering nor the new one is used.
    Adopt(theirs.positions);
    is_in_step_ = false;
    offer_.adopted = theirs.id;
    ++offer_.version;
  }
  const bool have_both_adopted = theirs.id != 0 && theirs.id == offer_.adopted && theirs.adopted == offer_.id;
  if (have_both_adopted || theirs.agreed == offer_.id) {
    offer_.agreed = offer_.adopted;
    is_in_step_ = true;
  } else if (theirs.declined == offer_.id && is_in_step_) {
    was_declined_ = true;
  } else {
    return offer_.version != version;
  }
  rejoins_ = false;
  Close();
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

bool Pairing::IsComparable(const RejoinOffer& theirs) const {
  return theirs.id != 0 && theirs.id != offer_.agreed && theirs.id != offer_.declined && is_in_step_ &&
         theirs.positions.is_in_step;
}

std::int64_t Pairing::Lead(int channel, const ChannelPositions& own, const ChannelPositions& theirs) const {
  return static_cast<std::int64_t>(own.published[channel] + numbering_.shifts[channel] -
                                   theirs.published[numbering_.channels[channel]]);
}

bool Pairing::Decline(const RejoinOffer& theirs, const ChannelPositions& own) {
  if (!IsComparable(theirs)) return false;
  // A peer that is ahead has gone on without this rank, which will find that out and may be told to rejoin.
  for (int channel = 0; channel < kMaxChannels; ++channel) {
    const std::int64_t lead = Lead(channel, own, theirs.positions) + (channel == own.next ? 1 : 0);
    if (lead < (numbering_.channels[channel] == theirs.positions.next ? 1 : 0)) return false;
  }
  offer_.declined = theirs.id;
  ++offer_.version;
  return true;
}

bool Pairing::HasSkipped(const RejoinOffer& theirs, const ChannelPositions& own) const {
  for (int channel = 0; channel < kMaxChannels && IsComparable(theirs); ++channel) {
    if (Lead(channel, own, theirs.positions) > 0) return true;
  }
  return false;
}

}  // namespace moiety
