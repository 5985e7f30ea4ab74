// The emulated driver's streams, events and graphs. Work runs as late as it may, when something waits for it,
// so a missing wait shows as a wrong result. Only the null stream runs at once, as a caller's own code on the
// CPU does.

#include <sys/resource.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "driver.h"
#include "threads.h"

using Work = std::function<void()>;

// A CUDA graph: the captured work, in order.
struct CUgraph_st {
  std::vector<Work> work;
  std::vector<CUstream> streams;  // The streams in the capture, starting with the one that began it.
};

struct CUgraphExec_st {
  std::shared_ptr<const std::vector<Work>> work;
};

// A stream: a queue of work that has not run yet.
struct CUstream_st {
  void RunUntil(std::uint64_t position) {
    if (done >= position) return;
    const emulator::Memory::Access access(emulator::DeviceMemory());
    while (done < position) {
      const Work next = std::move(waiting.front());
      waiting.pop_front();
      ++done;
      next();
    }
  }
  std::uint64_t end() const { return done + waiting.size(); }

  std::deque<Work> waiting;
  std::uint64_t done = 0;
  CUgraph capture = nullptr;
  // The end of this stream's work in the graph, or 0 once the capture's first stream has waited for it.
  std::size_t unjoined = 0;
};

// An event: a position in a stream, or in the graph that the stream is capturing.
struct CUevent_st {
  CUstream stream = nullptr;
  std::uint64_t position = 0;
  CUgraph capture = nullptr;
};

namespace {

// Logs a launch to the file that MOIETY_EMULATED_LAUNCHES names, if it is set.
void List(const char* launch) {
  static const char* const path = std::getenv("MOIETY_EMULATED_LAUNCHES");
  if (path != nullptr) std::ofstream(path, std::ios::app) << launch << '\n';
}

// Streams are never freed, since an event may outlive one.
CUstream NewStream() {
  static auto& streams = *new std::deque<CUstream_st>;
  return &streams.emplace_back();
}

CUstream Named(CUstream stream) {
  static CUstream null_stream = NewStream();
  return stream != nullptr ? stream : null_stream;
}

CUresult Enqueue(CUstream handle, Work work) {
  CUstream stream = Named(handle);
  if (stream->capture != nullptr) {
    stream->capture->work.push_back(std::move(work));
    stream->unjoined = stream->capture->work.size();
    return CUDA_SUCCESS;
  }
  stream->waiting.push_back(std::move(work));
  if (handle == nullptr) stream->RunUntil(stream->end());
  return CUDA_SUCCESS;
}

CUresult EnqueueOutsideGraphs(CUstream stream, Work work) {
  return Named(stream)->capture != nullptr ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
                                           : Enqueue(stream, std::move(work));
}

std::vector<std::byte> CopyOf(const void* host, std::size_t bytes) {
  return {static_cast<const std::byte*>(host), static_cast<const std::byte*>(host) + bytes};
}

std::atomic_ref<cuuint32_t> WordAt(CUdeviceptr address) {
  return std::atomic_ref(*reinterpret_cast<cuuint32_t*>(emulator::Bytes(address)));
}

std::int64_t VoluntarySwitches() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
}

// Returns the dynamic shared memory that a kernel's launches may ask for.
std::atomic<int>& MostSharedBytes(CUfunction function) {
  static std::mutex mutex;
  static auto& limits = *new std::map<CUfunction, std::atomic<int>>;
  const std::lock_guard lock(mutex);
  return limits.try_emplace(function, 48 << 10).first->second;
}

}  // namespace

using emulator::Bytes;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  EMULATED_CALL();
  return *stream = NewStream(), CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream stream) {
  EMULATED_CALL();
  if (Named(stream)->capture != nullptr) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return Named(stream)->RunUntil(Named(stream)->end()), CUDA_SUCCESS;
}
CUresult cuStreamDestroy(CUstream stream) { return cuStreamSynchronize(stream); }

// The limit is that of the smallest GPUs.
CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute which, int shared_bytes) {
  EMULATED_CALL();
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || shared_bytes > 99 << 10)
    return CUDA_ERROR_INVALID_VALUE;
  return MostSharedBytes(handle) = shared_bytes, CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction handle, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned,
                        unsigned, unsigned shared_bytes, CUstream stream, void** parameters, void**) {
  EMULATED_CALL();
  const auto* function = reinterpret_cast<const emulator::Function*>(handle);
  if (x * y * z == 0 || y > 65535 || z > 65535 || threads != static_cast<unsigned>(function->threads) ||
      shared_bytes != static_cast<unsigned>(function->shared_bytes) ||
      function->shared_bytes > MostSharedBytes(handle))
    return CUDA_ERROR_INVALID_VALUE;
  if (Named(stream)->capture == nullptr) List(function->name);
  return Enqueue(stream, [=, args = CopyOf(parameters[0], function->args_bytes)] {
    emulator::Run(*function, {x, y, z}, args.data());
  });
}
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  EMULATED_CALL();
  return Enqueue(stream, [=] {
    // The driver forbids a callback to wait for other GPU work. One that waits keeps giving up its core.
    const std::int64_t before = VoluntarySwitches();
    function(data);
    if (VoluntarySwitches() > before + 8) emulator::Fault("a host callback has waited");
  });
}
CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  EMULATED_CALL();
  if (flags != CU_STREAM_WAIT_VALUE_EQ) return CUDA_ERROR_NOT_SUPPORTED;
  return Enqueue(stream, [=] {
    while (WordAt(address) != value) std::this_thread::sleep_for(std::chrono::microseconds(20));
  });
}
CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) {
  EMULATED_CALL();
  return Enqueue(stream, [=] { WordAt(address) = value; });
}

CUresult cuMemAllocAsync(CUdeviceptr* pointer, size_t bytes, CUstream stream) {
  EMULATED_CALL();
  if (Named(stream)->capture != nullptr) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  *pointer = reinterpret_cast<CUdeviceptr>(emulator::DeviceMemory().Allocate(bytes));
  return *pointer != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
  EMULATED_CALL();
  return EnqueueOutsideGraphs(stream, [=] { emulator::DeviceMemory().Free(Bytes(pointer)); });
}
CUresult cuMemsetD8Async(CUdeviceptr pointer, unsigned char value, size_t bytes, CUstream stream) {
  EMULATED_CALL();
  return Enqueue(stream, [=] { std::memset(Bytes(pointer), value, bytes); });
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* host, size_t bytes, CUstream stream) {
  EMULATED_CALL();
  return EnqueueOutsideGraphs(
      stream, [=, staged = CopyOf(host, bytes)] { std::memcpy(Bytes(target), staged.data(), bytes); });
}
CUresult cuMemcpyDtoHAsync(void* host, CUdeviceptr source, size_t bytes, CUstream stream) {
  EMULATED_CALL();
  return EnqueueOutsideGraphs(stream, [=] { std::memcpy(host, Bytes(source), bytes); });
}
CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  EMULATED_CALL();
  return Enqueue(stream, [=] { std::memcpy(Bytes(target), Bytes(source), bytes); });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  EMULATED_CALL();
  return *event = new CUevent_st{Named(nullptr)}, CUDA_SUCCESS;
}
CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream handle) {
  EMULATED_CALL();
  CUstream stream = Named(handle);
  *event = {stream, stream->capture != nullptr ? stream->capture->work.size() : stream->end(),
            stream->capture};
  return CUDA_SUCCESS;
}
CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned) {
  EMULATED_CALL();
  CUstream stream = Named(handle);
  if (event->capture == nullptr && stream->capture == nullptr)
    return Enqueue(handle, [awaited = *event] { awaited.stream->RunUntil(awaited.position); });
  if (event->capture == nullptr || event->stream->capture != event->capture)
    return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  if (stream->capture == nullptr) (stream->capture = event->capture)->streams.push_back(stream);
  if (stream == stream->capture->streams.front() && event->stream->unjoined <= event->position)
    event->stream->unjoined = 0;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  EMULATED_CALL();
  *status =
      Named(stream)->capture != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  EMULATED_CALL();
  if (stream == nullptr || stream->capture != nullptr) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return stream->capture = new CUgraph_st{{}, {stream}}, CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  EMULATED_CALL();
  *graph = stream->capture;
  bool is_joined = true;
  for (CUstream each : (*graph)->streams) {
    is_joined &= std::exchange(each->unjoined, 0) == 0 || each == stream;
    each->capture = nullptr;
  }
  return is_joined ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* runnable, CUgraph graph, unsigned long long) {
  return *runnable = new CUgraphExec_st{std::make_shared<std::vector<Work>>(graph->work)}, CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec runnable) { return delete runnable, CUDA_SUCCESS; }
CUresult cuGraphLaunch(CUgraphExec runnable, CUstream stream) {
  EMULATED_CALL();
  List("graph");
  return EnqueueOutsideGraphs(stream, [all = runnable->work] {
    for (const Work& work : *all) work();
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
