#include "ops/cuda/host_calls.h"

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <thread>

namespace moiety::cuda {
namespace {

// Graphs may run beside each other, so their calls take turns on these flags. One more serves the stream.
constexpr std::size_t kCapturedFlags = 1 << 18;

}  // namespace

// The thread that runs the calls. It shares this state, so that nobody has to join it: a forked child cannot.
struct HostCalls::Runner {
  // A null call ends the thread.
  void Post(Call* call) {
    const std::lock_guard lock(mutex);
    calls.push_back(call);
    changed.notify_one();
  }

  Call* Next() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return !calls.empty(); });
    Call* call = calls.front();
    calls.pop_front();
    return call;
  }

  void Run() {
    while (Call* call = Next()) {
      call->function();
      const std::atomic_ref flag(*call->flag);
      if (!call->is_kept) delete call;
      flag.store(1, std::memory_order_release);
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Call*> calls;
};

HostCalls::HostCalls(const Gpu& gpu) : runner_(std::make_shared<Runner>()) {
  constexpr std::size_t kBytes = (kCapturedFlags + 1) * sizeof(std::uint32_t);
  flags_ = gpu.AllocatePinned(kBytes);
  std::memset(flags_.get(), 0, kBytes);
  std::thread(&Runner::Run, runner_).detach();
}

HostCalls::~HostCalls() { runner_->Post(nullptr); }

void HostCalls::Queue(CUstream stream, bool is_capturing, std::function<void()> function) {
  std::uint32_t* flag = reinterpret_cast<std::uint32_t*>(flags_.get()) +
                        (is_capturing ? captured_.size() % kCapturedFlags : kCapturedFlags);
  Call call{runner_.get(), std::move(function), flag, is_capturing};
  const CUhostFn post = [](void* queued) {
    static_cast<Call*>(queued)->runner->Post(static_cast<Call*>(queued));
  };
  MOIETY_CUDA(cuLaunchHostFunc, stream, post,
              is_capturing ? &captured_.emplace_back(std::move(call)) : new Call(std::move(call)));
  MOIETY_CUDA(cuStreamWaitValue32, stream, DevicePointer(flag), 1, CU_STREAM_WAIT_VALUE_EQ);
  MOIETY_CUDA(cuStreamWriteValue32, stream, DevicePointer(flag), 0, CU_STREAM_WRITE_VALUE_DEFAULT);
}

}  // namespace moiety::cuda
