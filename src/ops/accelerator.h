#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/file_descriptor.h"
#include "ops/device.h"
#include "ops/sampling.h"

namespace moiety {

// Memory that another process can map. It lasts until the last process that has mapped it is gone.
struct ExportedMemory {
  DeviceMemory memory;
  FileDescriptor handle;
};

// A device with memory of its own, which the host cannot touch. Its operations may return before they have
// run.
class Accelerator : public Device {
 public:
  Accelerator* accelerator() final { return this; }

  // Equal for the devices of all processes that use the same hardware.
  virtual std::string identity() const = 0;
  virtual std::int64_t FreeMemory() const = 0;
  // Changes while work is handed over, and for the first five minutes of a wait for it. Safe to call from any
  // thread.
  virtual std::uint64_t progress() const = 0;

  // Returns when all earlier operations have taken effect.
  virtual void Synchronize() = 0;
  // For as long as the result lives, operations go in order with the caller's own work on a native stream.
  [[nodiscard]] virtual std::shared_ptr<void> Follow(void* stream) = 0;

  // From memory that the caller has on this device.
  virtual void CopyWithin(DeviceInts source, DeviceInts target) = 0;

  // Zeroed.
  virtual ExportedMemory Export(std::int64_t bytes) = 0;
  // For reading. Throws if this device cannot reach the one that has the memory.
  virtual DeviceMemory Import(const FileDescriptor& handle, std::int64_t bytes) = 0;

  // One for each row, so that the logits need not go to the host. It is -1 if a logit is not finite.
  virtual void SampleTokens(Tensor logits, std::span<const SamplerArgs> samplers, std::int32_t* tokens) = 0;
};

}  // namespace moiety
