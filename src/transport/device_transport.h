#pragma once

#include <array>
#include <vector>

#include "transport/handle_passing.h"

namespace moiety {

// A Transport whose boxes are a device's memory. On a CPU they are the transport's own.
//
// On a GPU, peers of the host read a rank's outboxes in place, if their GPUs can. For any other peer, a
// message is copied into the transport's outbox, and a GPU that gets such a message copies it in. The
// transport's own protocol is the same either way, and with it the deadlines.
class DeviceTransport {
 public:
  using Extent = GatherList::Extent;

  // read(channel) is the part of its peers' messages that this rank can need.
  DeviceTransport(Device& device, const ep::Group& group, TransportOptions options,
                  FunctionRef<Extent(int channel)> read);

  Transport& control() { return transport_; }
  const Transport& control() const { return transport_; }
  Arena Inbox(int channel, int peer) const { return Arena({boxes_[peer][channel], channel_bytes_}); }

  // As Transport's. They wait for the device only where another rank is involved.
  void Publish(int channel, const ep::Peers& peers, FillGatherList describe);
  void Receive(int channel, const ep::Peers& peers);
  void Release(int channel, const ep::Peers& peers);

 private:
  bool IsCopied(int peer) const { return peer != transport_.rank() && imported_[peer].bytes.empty(); }
  bool HasGpu(int peer) const { return !transport_.note(peer).empty(); }
  // After a rank's message, for each peer: the one extent that covers its parcel.
  Extent& Cover(int channel, int sender, int receiver) const;
  void PlaceOnGpu(const ep::Group& group);
  void CopyOut(int channel);

  Device& device_;
  Accelerator* gpu_;
  std::int64_t channel_bytes_;
  std::array<Extent, kMaxChannels> read_;
  HandlePassing handles_;
  ExportedMemory outboxes_;
  Transport transport_;

  std::vector<DeviceMemory> imported_;  // By peer.
  DeviceMemory copies_;
  std::vector<std::array<std::byte*, kMaxChannels>> boxes_;  // By peer.
  std::vector<GatherList> gather_lists_;                     // By peer.
  std::vector<Extent> covers_;
};

}  // namespace moiety
