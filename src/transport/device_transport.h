#pragma once

#include <array>
#include <vector>

#include "transport/handle_passing.h"

namespace moiety {

// A Transport whose outboxes and inboxes are in a device's memory. On a CPU they are the Transport's own.
//
// On a GPU, peers on the same host read a rank's outboxes in place, if their GPUs can. For any other peer, a
// message is staged through the host: it is copied into the Transport's outbox, and a receiver with a GPU
// uploads it. The protocol and its deadlines are the Transport's on both paths.
class DeviceTransport {
 public:
  using Extent = GatherList::Extent;

  // read(channel) returns the part of its peers' messages that this rank can need.
  DeviceTransport(Device& device, const ep::Group& group, TransportOptions options,
                  FunctionRef<Extent(int channel)> read);

  // The host transport, which runs the protocol.
  Transport& control() { return transport_; }
  const Transport& control() const { return transport_; }
  Arena Inbox(int channel, int peer) const { return Arena({boxes_[peer][channel], channel_bytes_}); }

  // Publish, Receive and Release are the steps of Transport's cycle; Release also confirms the messages. They
  // synchronise with the device only where another rank is involved.
  void Publish(int channel, const ep::Peers& peers, FillGatherList describe);
  void Receive(int channel, const ep::Peers& peers);
  void Release(int channel, const ep::Peers& peers);

 private:
  // Returns whether messages to and from the peer use the host transport's boxes, and not imported GPU
  // memory.
  bool IsCopied(int peer) const { return peer != transport_.rank() && imported_[peer].bytes.empty(); }
  bool HasGpu(int peer) const { return !transport_.note(peer).empty(); }
  // Returns the one extent that covers the sender's gather list for the receiver. A table of these extents
  // follows the sender's message.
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
