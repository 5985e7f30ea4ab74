#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "base/futex.h"
#include "ops/cuda/gpu.h"

namespace moiety::cuda {

struct Grid {
  std::int64_t x = 1;
  int y = 1;
  int z = 1;
};

// Work for a GPU, in order. Safe to use from any thread.
//
// Launches are written down until something needs their results. A series that has come before, to the byte,
// is then replayed as a CUDA graph. So that a decode step is such a series, no kernel's arguments may depend
// on the length of a context: what changes from step to step is in device memory.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  explicit Queue(Gpu& gpu);
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  // An empty grid does nothing.
  template <class Args>
  void Launch(Grid grid, Args args) {
    static_assert(std::is_trivially_copyable_v<Args> && sizeof(Args) <= 4096);
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(&args);
#endif
    Record(Args::kKernel, grid, &args, sizeof(args));
  }

  // Not zeroed. It is freed after the work that has been queued by then.
  DeviceMemory Allocate(std::int64_t bytes);
  // As Gpu's, but dropping the memory waits for the work that has been queued.
  ExportedMemory Export(std::int64_t bytes);
  DeviceMemory Import(const FileDescriptor& handle, std::int64_t bytes) {
    return Guard(gpu_.Import(handle, bytes));
  }
  void Zero(DeviceBytes bytes);
  // The host's bytes may change as soon as it returns.
  void Upload(const void* host, std::int64_t bytes, void* target);
  void Download(const void* source, std::int64_t bytes, void* host);
  // Between any two of device memory and pinned memory.
  void Copy(const void* source, std::int64_t bytes, void* target);
  // On a thread of the driver's, when the earlier work has run. It must not throw, or call the driver.
  void CallHost(std::function<void()> call);
  void Synchronize();

  // Later work here waits for what a caller's stream has so far.
  void Await(CUstream stream);
  // The result makes a caller's stream wait for the work so far.
  std::function<void(void* stream)> Mark();

  // As Accelerator has them.
  std::shared_ptr<void> Follow(CUstream stream);
  std::uint64_t progress() const;

 private:
  class Turn;

  void Record(const Kernel& kernel, Grid grid, const void* args, std::size_t bytes);
  DeviceMemory Guard(DeviceMemory memory);
  void Submit();
  void LaunchEach(std::string_view series);
  CUgraphExec Capture(std::string_view series);
  void ForgetGraphs();
  bool IsCapturing(CUstream stream) const;
  // Later work goes to `stream`, and waits for the earlier.
  void SwitchTo(CUstream stream, bool waits);

  Gpu& gpu_;
  std::mutex mutex_;
  CUstream own_stream_ = nullptr;
  CUstream stream_ = nullptr;
  CUevent event_ = nullptr;
  bool is_idle_ = true;
  std::atomic<std::uint64_t> progress_{0};
  std::atomic<Deadline> turn_start_{Deadline::max()};

  std::string series_;
  int launches_ = 0;
  std::unordered_map<std::string, CUgraphExec> graphs_;  // Null for a series that has come only once.
  std::size_t graph_bytes_ = 0;
  std::list<std::function<void()>> captured_calls_;  // Callers' graphs may replay them at any time.
};

}  // namespace moiety::cuda
