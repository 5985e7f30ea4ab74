#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "memory.h"

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

// An emulator of libcuda, with the calls that moiety makes. It rejects the misuses that the real driver is
// known to reject.

namespace emulator {

// Returns the global lock, which EMULATED_CALL holds for the length of a driver call.
std::recursive_mutex& Lock();
Memory& DeviceMemory();
bool HasContext();

inline std::byte* Bytes(CUdeviceptr pointer) {
  return reinterpret_cast<std::byte*>(pointer);  // NOLINT: the driver's pointers are integers
}

}  // namespace emulator

// Starts a call that needs a current context.
#define EMULATED_CALL()                         \
  const std::lock_guard lock(emulator::Lock()); \
  if (!emulator::HasContext()) return CUDA_ERROR_INVALID_CONTEXT
