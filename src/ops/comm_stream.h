#pragma once

#include <functional>
#include <memory>

#include "ops/accelerator.h"
#include "ops/all_to_all.h"

namespace moiety {

// A GPU stream for communication. Calls are queued on it in order, and can become part of a CUDA graph that
// the caller is capturing, except for Synchronize and the calls that allocate or map memory.
class CommStream {
 public:
  virtual ~CommStream() = default;

  // Allocate, Export and Import work as Accelerator's do, but memory is not zeroed.
  virtual DeviceMemory Allocate(std::int64_t bytes) = 0;
  virtual ExportedMemory Export(std::int64_t bytes) = 0;
  virtual DeviceMemory Import(const FileDescriptor& handle, std::int64_t bytes) = 0;
  // Allocates pinned host memory, which the GPU can access too.
  virtual std::shared_ptr<std::byte> AllocatePinned(std::int64_t bytes) = 0;

  // Makes this stream wait for the work queued so far on a native (CUDA) stream.
  virtual void Await(void* stream) = 0;
  // Returns a function that makes a native stream wait for the work queued on this one so far.
  virtual std::function<void(void* stream)> Mark() = 0;
  virtual void Synchronize() = 0;
  // Returns whether a native stream is capturing a graph.
  virtual bool IsCapturing(void* stream) const = 0;

  // Copies bytes. Each side may be GPU memory or pinned memory.
  virtual void Copy(const void* source, std::int64_t bytes, void* target) = 0;
  // Queues a host callback, which runs on another thread. It may wait, but must not throw or use the GPU.
  virtual void CallHost(std::function<void()> call) = 0;

  // Launches a dispatch or combine kernel. A peer's message may hold any bits, so the kernels check each
  // value before they use it as an index.
  virtual void Run(const all_to_all::SendTokens& work) = 0;
  virtual void Run(const all_to_all::CountTokens& work) = 0;
  virtual void Run(const all_to_all::ReceiveTokens& work) = 0;
  virtual void Run(const all_to_all::SendResults& work) = 0;
  virtual void Run(const all_to_all::SumResults& work) = 0;
  virtual void Run(const all_to_all::SendRuns& work) = 0;
  virtual void Run(const all_to_all::ReceiveRuns& work) = 0;
};

}  // namespace moiety
