#include "ops/cuda/queue.h"

#include <cstring>

#include "base/log.h"

namespace moiety::cuda {
namespace {

// The shortest series that becomes a CUDA graph. Shorter ones are launched as quickly one by one.
constexpr int kLeastGraphLaunches = 6;
// The limit on the total size of the cached series: about 100,000 launches.
constexpr std::size_t kMostGraphBytes = 64 << 20;

// One recorded kernel launch. In a series, each header is followed by the kernel's arguments.
struct LaunchHeader {
  CUfunction function;
  unsigned grid[3];
  unsigned threads;
  unsigned shared_bytes;
  unsigned bytes;
};

}  // namespace

// A guard that gives exclusive use of the stream, after submitting all recorded launches to it.
class Queue::StreamLock {
 public:
  explicit StreamLock(Queue& queue) : queue_(queue), lock_(queue.mutex_), scope_(queue.gpu_) {
    queue.locked_at_ = Clock::now();
    queue.Submit();
    queue.is_idle_ = false;
  }
  ~StreamLock() { queue_.locked_at_ = Deadline::max(); }
  StreamLock(const StreamLock&) = delete;
  StreamLock& operator=(const StreamLock&) = delete;

 private:
  Queue& queue_;
  std::lock_guard<std::mutex> lock_;
  Gpu::Scope scope_;
};

// Time spent waiting counts as progress, for up to five minutes: the host cannot see how far the GPU has
// come, and a step with a long context may take many seconds.
std::uint64_t Queue::progress() const {
  const Deadline now = Clock::now();
  const Clock::duration waited = now - std::min(locked_at_.load(), now);
  return progress_ + std::min<Clock::duration>(waited, std::chrono::minutes(5)).count();
}

Queue::Queue(Gpu& gpu, bool calls_host) : gpu_(gpu) {
  if (calls_host) host_calls_.emplace(gpu);
  const Gpu::Scope scope(gpu);
  MOIETY_CUDA(cuStreamCreate, &own_stream_, CU_STREAM_NON_BLOCKING);
  MOIETY_CUDA(cuEventCreate, &event_, CU_EVENT_DISABLE_TIMING);
  stream_ = own_stream_;
}

Queue::~Queue() {
  FreeQuietly(gpu_, [&] {
    ForgetGraphs();
    MOIETY_CUDA(cuEventDestroy, event_);
    MOIETY_CUDA(cuStreamDestroy, own_stream_);
  });
}

void Queue::Record(const Kernel& kernel, Grid grid, const void* args, std::size_t bytes) {
  if (grid.x <= 0 || grid.y <= 0 || grid.z <= 0) return;
  const LaunchHeader header{
      gpu_.Find(kernel),
      {static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y), static_cast<unsigned>(grid.z)},
      static_cast<unsigned>(kernel.threads),
      static_cast<unsigned>(kernel.shared_bytes),
      static_cast<unsigned>(bytes)};
  const std::lock_guard lock(mutex_);
  series_.append(reinterpret_cast<const char*>(&header), sizeof(header));
  series_.append(static_cast<const char*>(args), bytes);
  ++launches_;
  ++progress_;
  is_idle_ = false;
  if (stream_ == own_stream_) return;
  // On a caller's stream, launch at once and leave CUDA graphs to the caller.
  const Gpu::Scope scope(gpu_);
  Submit();
}

void Queue::Submit() {
  const int launches = std::exchange(launches_, 0);
  const std::string series = std::exchange(series_, {});
  if (launches < kLeastGraphLaunches) return LaunchEach(series);
  if (graph_bytes_ > kMostGraphBytes) ForgetGraphs();
  const auto [entry, is_new] = graphs_.try_emplace(series, nullptr);
  if (is_new) {
    graph_bytes_ += series.size();
    return LaunchEach(series);
  }
  if (entry->second == nullptr) entry->second = Capture(series);
  MOIETY_CUDA(cuGraphLaunch, entry->second, stream_);
}

void Queue::LaunchEach(std::string_view series) {
  for (LaunchHeader header{}; !series.empty(); series.remove_prefix(sizeof(header) + header.bytes)) {
    std::memcpy(&header, series.data(), sizeof(header));
    void* args = const_cast<char*>(series.data()) + sizeof(header);
    MOIETY_CUDA(cuLaunchKernel, header.function, header.grid[0], header.grid[1], header.grid[2],
                header.threads, 1, 1, header.shared_bytes, stream_, &args, nullptr);
    ++progress_;
  }
}

CUgraphExec Queue::Capture(std::string_view series) {
  CUgraph graph = nullptr;
  MOIETY_CUDA(cuStreamBeginCapture, stream_, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  LaunchEach(series);
  MOIETY_CUDA(cuStreamEndCapture, stream_, &graph);
  CUgraphExec runnable = nullptr;
  const CUresult result = Driver::Get().cuGraphInstantiateWithFlags(&runnable, graph, 0);
  MOIETY_CUDA(cuGraphDestroy, graph);
  Check(result, "cuGraphInstantiate");
  return runnable;
}

void Queue::ForgetGraphs() {
  graph_bytes_ = 0;
  for (const auto& entry : std::exchange(graphs_, {})) {
    if (entry.second != nullptr) MOIETY_CUDA(cuGraphExecDestroy, entry.second);
  }
}

// Allocates from the stream's memory pool, since cuMemAlloc would round each expert up to 2 MiB.
DeviceMemory Queue::Allocate(std::int64_t bytes) {
  if (bytes == 0) return {};
  CUdeviceptr pointer = 0;
  {
    const StreamLock stream_lock(*this);
    Check(Driver::Get().cuMemAllocAsync(&pointer, bytes, stream_),
          fmt::format("allocating {}", FormatBytes(bytes)));
  }
  const auto free = [queue = shared_from_this()](const void* address) {
    FreeQuietly(queue->gpu_, [&] {
      const StreamLock stream_lock(*queue);
      MOIETY_CUDA(cuMemFreeAsync, DevicePointer(address), queue->stream_);
    });
  };
  return {{AddressOf(pointer), bytes}, std::shared_ptr<const void>(AddressOf(pointer), free)};
}

ExportedMemory Queue::Export(std::int64_t bytes) {
  try {
    ExportedMemory exported = gpu_.Export(bytes);
    return {Guard(std::move(exported.memory)), std::move(exported.handle)};
  } catch (const OutOfMemoryError&) {
    throw;
  } catch (const Error& error) {
    static std::once_flag warned;
    std::call_once(warned, [&] {
      LogWarning(fmt::format("other ranks cannot read this GPU's memory ({}); rows go through the host",
                             error.what()));
    });
    return {Allocate(bytes)};
  }
}

DeviceMemory Queue::Guard(DeviceMemory memory) {
  const auto wait = [queue = shared_from_this(), owner = std::move(memory.owner)](const void*) {
    FreeQuietly(queue->gpu_, [&] { queue->Synchronize(); });
  };
  return {memory.bytes, std::shared_ptr<const void>(memory.bytes.address(), wait)};
}

void Queue::Zero(DeviceBytes bytes) {
  if (bytes.empty()) return;
  const StreamLock stream_lock(*this);
  MOIETY_CUDA(cuMemsetD8Async, DevicePointer(bytes.address()), 0, bytes.size(), stream_);
}

// The driver copies pageable memory to its pinned staging buffers before it returns.
void Queue::Upload(const void* host, std::int64_t bytes, void* target) {
  if (bytes == 0) return;
  const StreamLock stream_lock(*this);
  MOIETY_CUDA(cuMemcpyHtoDAsync, DevicePointer(target), host, bytes, stream_);
}

void Queue::Download(const void* source, std::int64_t bytes, void* host) {
  if (bytes == 0) return;
  const StreamLock stream_lock(*this);
  MOIETY_CUDA(cuMemcpyDtoHAsync, host, DevicePointer(source), bytes, stream_);
  MOIETY_CUDA(cuStreamSynchronize, stream_);
  is_idle_ = true;
}

void Queue::Copy(const void* source, std::int64_t bytes, void* target) {
  if (bytes == 0) return;
  const StreamLock stream_lock(*this);
  MOIETY_CUDA(cuMemcpyAsync, DevicePointer(target), DevicePointer(source), bytes, stream_);
}

void Queue::CallHost(std::function<void()> call) {
  if (!host_calls_) Fail("this queue was made without host calls");
  const StreamLock stream_lock(*this);
  host_calls_->Queue(stream_, IsCapturing(stream_), std::move(call));
}

void Queue::Await(CUstream stream) {
  const StreamLock stream_lock(*this);
  MOIETY_CUDA(cuEventRecord, event_, stream);
  MOIETY_CUDA(cuStreamWaitEvent, stream_, event_, 0);
}

std::function<void(void*)> Queue::Mark() {
  const StreamLock stream_lock(*this);
  CUevent created = nullptr;
  MOIETY_CUDA(cuEventCreate, &created, CU_EVENT_DISABLE_TIMING);
  const std::shared_ptr<CUevent_st> event(
      created, [&gpu = gpu_](CUevent each) { FreeQuietly(gpu, [=] { MOIETY_CUDA(cuEventDestroy, each); }); });
  MOIETY_CUDA(cuEventRecord, created, stream_);
  return [event, &gpu = gpu_](void* stream) {
    const Gpu::Scope scope(gpu);
    MOIETY_CUDA(cuStreamWaitEvent, static_cast<CUstream>(stream), event.get(), 0);
  };
}

bool Queue::IsCapturing(CUstream stream) const {
  const Gpu::Scope scope(gpu_);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  MOIETY_CUDA(cuStreamIsCapturing, stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

bool Queue::InCallersGraph() {
  const std::lock_guard lock(mutex_);
  return stream_ != own_stream_ && IsCapturing(stream_);
}

void Queue::Synchronize() {
  if (const std::lock_guard lock(mutex_); is_idle_) return;
  const StreamLock stream_lock(*this);
  MOIETY_CUDA(cuStreamSynchronize, stream_);
  is_idle_ = true;
}

void Queue::SwitchTo(CUstream stream, bool waits) {
  const StreamLock stream_lock(*this);
  CUstream earlier = std::exchange(stream_, stream);
  if (!waits) return;
  MOIETY_CUDA(cuEventRecord, event_, earlier);
  MOIETY_CUDA(cuStreamWaitEvent, stream, event_, 0);
}

// Callers' streams are serialised through this queue's own, since they share scratch memory. A CUDA graph
// cannot depend on work outside it, so during capture the caller must keep the order.
std::shared_ptr<void> Queue::Follow(CUstream stream) {
  const bool waits = !IsCapturing(stream);
  SwitchTo(stream, waits);
  return {this, [waits](Queue* queue) {
            FreeQuietly(queue->gpu_, [&] { queue->SwitchTo(queue->own_stream_, waits); });
          }};
}

}  // namespace moiety::cuda
