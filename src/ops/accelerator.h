#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/file_descriptor.h"
#include "ops/device.h"
#include "ops/sampling.h"

namespace moiety {

// Device memory that another process can map. It lasts until the last process that has mapped it is gone.
struct ExportedMemory {
  DeviceMemory memory;
  FileDescriptor handle;
};

// A device with memory of its own, which the host cannot touch: a GPU. Its operations are asynchronous.
class Accelerator : public Device {
 public:
  Accelerator* accelerator() final { return this; }

  // Returns a string that is equal in all processes that use the same physical device.
  virtual std::string identity() const = 0;
  virtual std::int64_t FreeMemory() const = 0;
  // Returns a counter that changes while work is submitted, and for the first five minutes of a wait for the
  // device. Safe to call from any thread.
  virtual std::uint64_t progress() const = 0;

  // Returns when all earlier operations have taken effect.
  virtual void Synchronize() = 0;
  // Orders operations with the caller's own work on a native (CUDA) stream, for as long as the result lives.
  [[nodiscard]] virtual std::shared_ptr<void> Follow(void* stream) = 0;

  // Copies device to device, from memory that the caller has on this device.
  virtual void CopyWithin(DeviceInts source, DeviceInts target) = 0;

  // Allocates zeroed memory that other processes can import, or if the system rules that out, has no handle.
  virtual ExportedMemory Export(std::int64_t bytes) = 0;
  // Maps exported memory for reading. Throws if this device cannot reach the one that has the memory.
  virtual DeviceMemory Import(const FileDescriptor& handle, std::int64_t bytes) = 0;

  // Samples one token for each row on the device, so that the logits need not go to the host. `tokens` is
  // host memory, and gets -1 for a row with a logit that is not finite.
  virtual void SampleTokens(Tensor logits, std::span<const SamplerArgs> samplers, std::int32_t* tokens) = 0;
};

}  // namespace moiety
