#pragma once

#include <exception>
#include <mutex>
#include <string>

#include "moiety/gpu_ep.h"
#include "ops/comm_stream.h"
#include "transport/handle_passing.h"

namespace moiety {

// A Transport's cycle as work on a GPU stream, with the boxes in GPU memory that all ranks can read. The
// protocol, and with it the deadlines, runs in calls from the stream to the host. So no kernel ever waits for
// a peer, and a graph can replay it all.
class StreamTransport {
 public:
  // What a message says of itself on the host.
  struct Label {
    std::string terms;  // That all ranks must agree on.
    int size = 0;
    int most_size = 0;  // That fits a box.
  };

  StreamTransport(const ep::Group& group, std::unique_ptr<CommStream> comm_stream, std::int64_t box_bytes);
  ~StreamTransport();

  int rank() const { return transport_.rank(); }
  int ranks() const { return transport_.ranks(); }
  bool is_usable() const { return is_usable_; }
  std::int64_t box_bytes() const { return box_bytes_; }
  CommStream& comm_stream() const { return *comm_stream_; }
  const std::shared_ptr<std::vector<std::int32_t>>& own_active() const { return own_active_; }
  // The GPU can set it, to have the next Release report a lack of room.
  std::int32_t* overflow() const { return pinned_ints_ + 2 * ranks(); }

  // Throws, once, what has gone wrong on the stream.
  void Rethrow();

  // `write` queues what fills the outbox. The caller's stream waits for it.
  void Send(int channel, const Label& label, const ep::GpuPeers& peers,
            FunctionRef<void(std::byte* outbox)> write);
  // May be repeated.
  all_to_all::Inboxes Receive(int channel, const Label& label, const ep::GpuPeers& peers);
  ep::GpuEvent Release(int channel, const ep::GpuPeers& peers);

 private:
  std::span<std::int32_t> active() const { return std::span(pinned_ints_, ranks()); }
  std::span<std::int32_t> sizes() const { return std::span(pinned_ints_ + ranks(), ranks()); }
  bool Connect(const ep::Group& group);
  void Enter(const ep::GpuPeers& peers);
  void Leave(const ep::GpuPeers& peers);
  // Runs `step` in the stream's order.
  void OnHost(const ep::GpuPeers& peers, std::function<void(const ep::Peers&)> step);
  void ReadLabels(int channel, const Label& label);

  std::unique_ptr<CommStream> comm_stream_;
  std::int64_t box_bytes_;
  HandlePassing handles_{/*has_gpu=*/true};
  ExportedMemory outboxes_;
  Transport transport_;
  std::vector<DeviceMemory> imported_;
  bool is_usable_ = false;

  // The active ranks of the present call, the sizes of their messages, and `overflow`.
  std::shared_ptr<std::byte> pinned_;
  std::int32_t* pinned_ints_ = nullptr;
  DeviceMemory tables_;  // Each channel's inboxes, and then a copy of the sizes.
  std::shared_ptr<std::vector<std::int32_t>> own_active_;

  std::mutex mutex_;
  std::exception_ptr error_;
};

}  // namespace moiety
