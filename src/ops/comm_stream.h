#pragma once

#include <functional>
#include <memory>

#include "ops/accelerator.h"
#include "ops/all_to_all.h"

namespace moiety {

// A GPU stream for communication. Everything here is queued on it, in order, and can become part of a graph
// that the caller is capturing, except for Synchronize and what gets memory.
class CommStream {
 public:
  virtual ~CommStream() = default;

  // None of it is zeroed.
  virtual DeviceMemory Allocate(std::int64_t bytes) = 0;
  virtual ExportedMemory Export(std::int64_t bytes) = 0;
  virtual DeviceMemory Import(const FileDescriptor& handle, std::int64_t bytes) = 0;
  // Host memory that the GPU can use too.
  virtual std::shared_ptr<std::byte> AllocatePinned(std::int64_t bytes) = 0;

  // Waits for what a native stream has so far.
  virtual void Await(void* stream) = 0;
  // The result makes a native stream wait for the work so far.
  virtual std::function<void(void* stream)> Mark() = 0;
  virtual void Synchronize() = 0;

  // Between any two of GPU memory and pinned memory.
  virtual void Copy(const void* source, std::int64_t bytes, void* target) = 0;
  // On another thread. It must not throw, or use the GPU.
  virtual void CallHost(std::function<void()> call) = 0;

  // What they read of a peer may be any bits, and is checked before it is used as an index.
  virtual void Run(const all_to_all::SendTokens& work) = 0;
  virtual void Run(const all_to_all::CountTokens& work) = 0;
  virtual void Run(const all_to_all::ReceiveTokens& work) = 0;
  virtual void Run(const all_to_all::SendResults& work) = 0;
  virtual void Run(const all_to_all::SumResults& work) = 0;
};

}  // namespace moiety
