#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "base/arena.h"
#include "base/timeline.h"
#include "transport/device_transport.h"

namespace moiety {

// A step's tokens can be cut in two, so that one half computes while the other's rows travel.
inline constexpr int kMaxMicroBatches = 2;

// The outcome of a step's exchanges. Losing a peer is an ordinary outcome, so it is returned and not thrown.
struct [[nodiscard]] Status {
  int lost_rank = -1;  // A rank that fell silent, gave up on this rank, or sent a malformed message.

  bool ok() const { return lost_rank < 0; }
};

// A communicator's members, and how long it waits for them.
struct CommunicatorOptions {
  ep::Group group;
  std::vector<int> members;  // Each member's rank in the cluster.
  std::uint32_t epoch = 0;
  // Called about every 50 ms of a wait, with the rank that is awaited and the time for which nothing has come
  // from it. The wait has no other deadline, and ends if this returns false.
  std::function<bool(int rank, std::chrono::milliseconds silence)> keeps_waiting;
  Timeline* timeline = nullptr;
  // If set, called when a rank's message has failed its checksum, before that rank counts as lost.
  std::function<void(int sender)> on_corruption;
};

// A group of ranks that all need each other, and the transport between them. Once a member is lost, no call
// waits any more, and the inboxes are meaningless but safe to read. So a caller can go on to a convenient
// place, and ask for the status there.
class Communicator {
 public:
  // read(channel) returns the part of its peers' messages that this rank can need. Without `read`, all of
  // every message may be read.
  Communicator(Device& device, const CommunicatorOptions& options, std::int64_t channel_bytes,
               std::string purpose, const std::function<GatherList::Extent(int channel)>& read = {});
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  int index() const { return transport_.control().rank(); }
  int size() const { return transport_.control().ranks(); }
  Status status() const { return status_; }
  Timeline& timeline() const { return timeline_; }

  // Returns the memory that holds a member's message. This rank's own inbox is its outbox.
  Arena Inbox(int channel, int member) const { return transport_.Inbox(channel, member); }

  // The steps of Transport's cycle. A lost member shows in status().
  void Acquire(int channel);
  void Publish(int channel, FillGatherList describe) { transport_.Publish(channel, peers_, describe); }
  void Receive(int channel);
  void Release(int channel);

  // Sends a keepalive to the members.
  void SendKeepalive() { transport_.control().SendKeepalive(); }
  // Records the member as lost, unless another already is, and ends all waiting.
  void Blame(int member);

 private:
  void OnIdle();
  void NoticeLoss();

  DeviceTransport transport_;
  std::vector<int> members_;
  std::vector<std::int32_t> active_;
  ep::Peers peers_;
  Timeline& timeline_;
  Status status_;

  std::function<bool(int, std::chrono::milliseconds)> keeps_waiting_;
  std::function<void(int)> on_corruption_;
  // The member that the current wait is for, with its last keepalive count; and how long it has been silent.
  std::pair<int, std::uint64_t> awaited_and_heard_;
  std::chrono::milliseconds silence_{0};
};

}  // namespace moiety
