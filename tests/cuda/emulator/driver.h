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

// A stand-in for libcuda, with the calls that moiety makes. It refuses what the real one does, as far as it
// knows.

namespace emulator {

// Held during every call.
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
