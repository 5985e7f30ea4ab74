#pragma once

#include <exception>
#include <mutex>
#include <string>

#include "moiety/gpu_ep.h"
#include "ops/comm_stream.h"
#include "transport/handle_passing.h"

namespace moiety {

// A Transport whose cycle is queued on a GPU stream, with outboxes in GPU memory that all ranks can read. The
// protocol and its deadlines run on a host thread that the stream waits for. So no kernel ever waits for a
// peer, and a CUDA graph can replay it all.
class StreamTransport {
 public:
  // A message's metadata, which travels through the host while its rows stay on the GPU.
  struct Label {
    std::string terms;  // What all ranks must agree on, in words for an error message.
    int size = 0;
    int most_size = 0;  // The largest `size` that fits an outbox.
  };

  StreamTransport(const ep::Group& group, std::unique_ptr<CommStream> comm_stream, std::int64_t box_bytes,
                  int channels = kMaxChannels);
  ~StreamTransport();

  int rank() const { return transport_.rank(); }
  int ranks() const { return transport_.ranks(); }
  bool is_usable() const { return is_usable_; }
  std::int64_t box_bytes() const { return box_bytes_; }
  CommStream& comm_stream() const { return *comm_stream_; }
  const std::shared_ptr<std::vector<std::int32_t>>& own_active() const { return own_active_; }
  // Returns where a kernel can note a fault, for the next Release to report.
  all_to_all::Fault* fault() const {
    return reinterpret_cast<all_to_all::Fault*>(pinned_ints_ + 2 * ranks());
  }

  // Throws the first error that a host callback has met, if any, and clears it.
  void Rethrow();

  // Transport::Rejoin, for when no work is queued. The next Send meets the peer, also in a graph's replay.
  void Rejoin(int peer) { transport_.Rejoin(peer); }
  // Meets the peers before a call on `channel`, and waits for that. Returns whether some were on other
  // channels. A graph has its channels built in, so all ranks must then start again at the first of each
  // kind.
  bool Meet(int channel, const ChannelOrder& order, const ep::GpuPeers& peers);

  // Queues an Acquire, the work that fills the outbox (through `write`) and a Publish. The caller's stream
  // waits for all three.
  void Send(int channel, const Label& label, const ep::GpuPeers& peers,
            FunctionRef<void(std::byte* outbox)> write);
  // Queues a wait for the peers' messages, and returns their inboxes. May be repeated.
  all_to_all::Inboxes Receive(int channel, const Label& label, const ep::GpuPeers& peers);
  ep::GpuEvent Release(int channel, const ep::GpuPeers& peers);
  void Discard(int channel, const ep::GpuPeers& peers);

 private:
  std::span<std::int32_t> active() const { return std::span(pinned_ints_, ranks()); }
  std::span<std::int32_t> sizes() const { return std::span(pinned_ints_ + ranks(), ranks()); }
  bool Connect(const ep::Group& group);
  void Enter(const ep::GpuPeers& peers);
  void Leave(const ep::GpuPeers& peers);
  // Queues `step` as a host callback on the stream.
  void OnHost(const ep::GpuPeers& peers, std::function<void(const ep::Peers&)> step);
  void ReadLabels(int channel, const Label& label);

  std::unique_ptr<CommStream> comm_stream_;
  std::int64_t box_bytes_;
  HandlePassing handles_{/*has_gpu=*/true};
  ExportedMemory outboxes_;
  Transport transport_;
  std::vector<DeviceMemory> imported_;
  bool is_usable_ = false;
  bool restarts_ = false;  // Meet's result, which a host callback sets.

  // Pinned memory for the active ranks of the current call, the sizes of their messages, and `fault`.
  std::shared_ptr<std::byte> pinned_;
  std::int32_t* pinned_ints_ = nullptr;
  DeviceMemory tables_;  // Each channel's inboxes, and then a copy of the sizes.
  std::shared_ptr<std::vector<std::int32_t>> own_active_;

  std::mutex mutex_;
  std::exception_ptr error_;
};

}  // namespace moiety
