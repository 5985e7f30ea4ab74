#pragma once

#include <functional>
#include <list>
#include <memory>

#include "ops/cuda/gpu.h"

namespace moiety::cuda {

// Host functions in the order of a stream, which may wait for other processes. The driver forbids that of its
// own callbacks. So a callback only hands the function to a thread of this object's, and the stream then
// waits for a flag that the thread raises. A CUDA graph can replay both.
class HostCalls {
 public:
  explicit HostCalls(const Gpu& gpu);
  // The streams must have finished their calls.
  ~HostCalls();
  HostCalls(const HostCalls&) = delete;
  HostCalls& operator=(const HostCalls&) = delete;

  // Queues `function`, with the GPU's context current. All calls that are not captured are for one stream.
  void Queue(CUstream stream, bool is_capturing, std::function<void()> function);

 private:
  struct Runner;
  struct Call {
    Runner* runner;
    std::function<void()> function;
    std::uint32_t* flag;
    bool is_kept;
  };

  std::shared_ptr<std::byte> flags_;
  std::shared_ptr<Runner> runner_;
  std::list<Call> captured_;  // Kept, since a caller's graph may replay them at any time.
};

}  // namespace moiety::cuda
