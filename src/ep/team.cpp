#include "ep/team.h"

#include <algorithm>
#include <utility>

namespace moiety {

using namespace std::chrono_literals;

Team::Team(const TeamOptions& options, std::int64_t channel_bytes, std::string purpose) try
    : transport_(options.group, {.channel_bytes = channel_bytes,
                                 .terms = std::move(purpose),
                                 .epoch = options.epoch,
                                 .lingers = false}),
      members_(options.members),
      active_(members_.size(), 1),
      peers_{active_, std::nullopt, [this]{OnIdle();}
}  // namespace moiety
, timeline_(*options.timeline), keeps_waiting_(options.keeps_waiting) {}
catch (const HandshakeError& error) {
  throw HandshakeError(options.members[error.rank], error.reason);
}

// Silence is counted in calls, so that time in which this process did not run is not a peer's fault.
void Team::OnIdle() {
  const int member = transport_.awaited();
  const std::pair now(member, transport_.Pulses(member));
  silence_ = std::exchange(awaited_and_heard_, now) == now ? silence_ + Transport::kLongestSlice : 0ms;
  if (!keeps_waiting_(members_[member], silence_)) Blame(member);
  NoticeLoss();
}

Arena Team::Inbox(int channel, int member) const {
  const std::span box = transport_.Inbox(channel, member);
  return Arena({box.data(), std::ssize(box)});
}

void Team::Acquire(int channel) {
  const auto timed = timeline_.Time(Activity::kWaiting);
  silence_ = 0ms;
  transport_.Acquire(channel, peers_);
  NoticeLoss();
}

void Team::Receive(int channel) {
  const auto timed = timeline_.Time(Activity::kWaiting);
  silence_ = 0ms;
  transport_.Receive(channel, peers_);
  NoticeLoss();
}

void Team::Release(int channel) {
  transport_.Confirm(channel, peers_);
  transport_.Release(channel);
  NoticeLoss();
}

void Team::Blame(int member) {
  if (status_.ok()) status_ = {members_[member]};
  std::ranges::fill(active_, 0);
}

void Team::NoticeLoss() {
  const auto lost = std::ranges::find(active_, 0);
  if (lost != active_.end()) Blame(static_cast<int>(lost - active_.begin()));
}

}  // namespace moiety
