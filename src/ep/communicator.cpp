#include "ep/communicator.h"

#include <algorithm>
#include <utility>

namespace moiety {

using namespace std::chrono_literals;

namespace {

// Connects the members. A HandshakeError names the failed rank by its number in the cluster.
DeviceTransport Join(Device& device, const CommunicatorOptions& comm, std::int64_t channel_bytes,
                     std::string purpose, const std::function<GatherList::Extent(int)>& read) {
  try {
    return {
        device,
        comm.group,
        {.channel_bytes = channel_bytes, .terms = std::move(purpose), .epoch = comm.epoch, .lingers = false},
        [&](int channel) {
          return read ? read(channel) : GatherList::Extent{0, channel_bytes};
        }};
  } catch (const HandshakeError& error) {
    throw HandshakeError(comm.members[error.rank], error.reason);
  }
}

}  // namespace

Communicator::Communicator(Device& device, const CommunicatorOptions& options, std::int64_t channel_bytes,
                           std::string purpose, const std::function<GatherList::Extent(int)>& read)
    : transport_(Join(device, options, channel_bytes, std::move(purpose), read)),
      members_(options.members),
      active_(members_.size(), 1),
      peers_{active_, std::nullopt, std::bind_front(&Communicator::OnIdle, this)},
      timeline_(*options.timeline),
      keeps_waiting_(options.keeps_waiting),
      on_corruption_(options.on_corruption) {}

// Silence is counted in calls of OnIdle, so that time in which this process did not run is not a peer's
// fault.
void Communicator::OnIdle() {
  const int member = transport_.control().awaited();
  const std::pair now(member, transport_.control().Keepalives(member));
  silence_ = std::exchange(awaited_and_heard_, now) == now ? silence_ + Transport::kLongestSlice : 0ms;
  if (!keeps_waiting_(members_[member], silence_)) Blame(member);
  NoticeLoss();
}

void Communicator::Acquire(int channel) {
  const auto timed = timeline_.Time(Activity::kWaiting);
  silence_ = 0ms;
  transport_.control().Acquire(channel, peers_);
  NoticeLoss();
}

void Communicator::Receive(int channel) {
  const auto timed = timeline_.Time(Activity::kWaiting);
  silence_ = 0ms;
  transport_.Receive(channel, peers_);
  NoticeLoss();
}

void Communicator::Release(int channel) {
  transport_.Release(channel, peers_);
  NoticeLoss();
}

void Communicator::Blame(int member) {
  if (status_.ok()) status_ = {members_[member]};
  std::ranges::fill(active_, 0);
}

void Communicator::NoticeLoss() {
  const auto lost = std::ranges::find(active_, 0);
  if (lost == active_.end()) return;
  const auto member = static_cast<int>(lost - active_.begin());
  if (status_.ok() && on_corruption_ && transport_.control().IsCorrupted(member))
    on_corruption_(members_[member]);
  Blame(member);
}

}  // namespace moiety
