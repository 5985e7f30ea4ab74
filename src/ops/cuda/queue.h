#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "base/futex.h"
#include "ops/cuda/gpu.h"
#include "ops/cuda/host_calls.h"

namespace moiety::cuda {

// The number of blocks in a kernel launch.
struct Grid {
  std::int64_t x = 1;
  int y = 1;
  int z = 1;
};

// An ordered queue of GPU work, on a CUDA stream. Safe to use from any thread.
//
// Kernel launches are recorded until something needs their results. A series of launches that has been seen
// before, to the byte, is then replayed as a CUDA graph. So that a decode step is such a series, no kernel's
// arguments may depend on a context length: what changes from step to step is in device memory.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  explicit Queue(Gpu& gpu, bool calls_host = false);
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  // Queues the kernel Args::kKernel. An empty grid does nothing.
  template <class Args>
  void Launch(Grid grid, Args args) {
    static_assert(std::is_trivially_copyable_v<Args> && sizeof(Args) <= 4096);
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(&args);
#endif
    Record(Args::kKernel, grid, &args, sizeof(args));
  }

  // Allocates device memory, not zeroed. Dropping it frees it after the work that has been queued by then.
  DeviceMemory Allocate(std::int64_t bytes);
  // Export and Import wrap those of Gpu, so that dropping the memory waits for the queued work. Where memory
  // cannot be exported, as under WSL2, Export gives plain memory and no handle.
  ExportedMemory Export(std::int64_t bytes);
  DeviceMemory Import(const FileDescriptor& handle, std::int64_t bytes) {
    return Guard(gpu_.Import(handle, bytes));
  }
  void Zero(DeviceBytes bytes);
  // Copies to the GPU. The caller may change `host` as soon as this returns.
  void Upload(const void* host, std::int64_t bytes, void* target);
  void Download(const void* source, std::int64_t bytes, void* host);
  // Queues a copy. Each side may be device memory or pinned memory.
  void Copy(const void* source, std::int64_t bytes, void* target);
  // Queues a function, which runs on another thread after the earlier work and before the later. It must not
  // throw, or call the driver. Needs `calls_host`.
  void CallHost(std::function<void()> call);
  void Synchronize();
  bool IsCapturing(CUstream stream) const;

  // Makes later work in this queue wait for the work now in a caller's stream.
  void Await(CUstream stream);
  // Records an event, and returns a function that makes a caller's stream wait for it.
  std::function<void(void* stream)> Mark();

  // Sends work to a caller's stream for as long as the result lives, as in Accelerator::Follow.
  std::shared_ptr<void> Follow(CUstream stream);
  // Returns whether work now goes into a caller's CUDA graph, which can hold no Upload or Download.
  bool InCallersGraph();
  // Returns a counter that shows the GPU is not hung, as in Accelerator::progress.
  std::uint64_t progress() const;

 private:
  class StreamLock;

  void Record(const Kernel& kernel, Grid grid, const void* args, std::size_t bytes);
  // Wraps `memory` so that dropping it waits for the queued work.
  DeviceMemory Guard(DeviceMemory memory);
  // Sends the recorded launches to the stream, as a CUDA graph if the series has been seen before.
  void Submit();
  void LaunchEach(std::string_view series);
  CUgraphExec Capture(std::string_view series);
  void ForgetGraphs();
  // Sends later work to `stream`. With `waits`, that stream first waits for the earlier work.
  void SwitchTo(CUstream stream, bool waits);

  Gpu& gpu_;
  std::mutex mutex_;
  CUstream own_stream_ = nullptr;
  CUstream stream_ = nullptr;
  CUevent event_ = nullptr;
  bool is_idle_ = true;
  std::atomic<std::uint64_t> progress_{0};
  std::atomic<Deadline> locked_at_{Deadline::max()};  // When a StreamLock was taken, if one is held.

  std::string series_;  // The launches that are recorded and not yet submitted.
  int launches_ = 0;
  std::unordered_map<std::string, CUgraphExec> graphs_;  // By series. Null if seen only once.
  std::size_t graph_bytes_ = 0;
  std::optional<HostCalls> host_calls_;
};

}  // namespace moiety::cuda
