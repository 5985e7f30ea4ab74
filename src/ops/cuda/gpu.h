#pragma once

#include <algorithm>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "ops/accelerator.h"
#include "ops/cuda/driver.h"
#include "ops/cuda/kernels/arguments.h"

namespace moiety::cuda {

// One GPU, with the kernels loaded. It uses the primary CUDA context, as PyTorch does, and lasts as long as
// the process. Safe to use from any thread.
class Gpu {
 public:
  // A guard that makes the GPU's CUDA context current on this thread, and then restores the caller's.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu) { MOIETY_CUDA(cuCtxPushCurrent, gpu.context_); }
    ~Scope() {
      CUcontext left = nullptr;
      pop_(&left);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    decltype(Driver::cuCtxPopCurrent) pop_ = Driver::Get().cuCtxPopCurrent;
  };

  static Gpu& Open(int index);

  const std::string& architecture() const { return architecture_; }  // Such as "sm_90".
  const std::string& identity() const { return identity_; }
  // Returns the grid size for a kernel whose blocks loop over `tasks`: no more than it takes to fill the GPU.
  std::int64_t Blocks(std::int64_t tasks) const { return std::min<std::int64_t>(tasks, 16 * processors_); }
  std::int64_t total_memory() const { return total_memory_; }
  std::int64_t FreeMemory() const;

  CUfunction Find(const Kernel& kernel);

  // Memory from Export, Import and AllocatePinned must not be freed while the GPU may still use it. New
  // memory is not zeroed.
  ExportedMemory Export(std::int64_t bytes) const;
  DeviceMemory Import(const FileDescriptor& handle, std::int64_t bytes) const;
  // Allocates pinned host memory, which kernels can use at the same address.
  std::shared_ptr<std::byte> AllocatePinned(std::int64_t bytes) const;

 private:
  explicit Gpu(int index);

  CUmemAllocationProp SharedProperties() const;
  std::size_t SharedSize(std::int64_t bytes) const;
  // Maps an allocation into this process, and takes ownership of `handle`.
  DeviceMemory Map(CUmemGenericAllocationHandle handle, std::int64_t bytes, CUmemAccess_flags access) const;

  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  std::string architecture_;
  std::string identity_;
  int processors_ = 0;
  std::int64_t total_memory_ = 0;

  std::vector<CUmodule> modules_;
  std::mutex mutex_;
  std::unordered_map<const Kernel*, CUfunction> functions_;
};

// Calls `free` in the GPU's context and ignores errors, for destructors: once the GPU has failed, or the
// process is ending, nothing is left to free.
template <class Free>
void FreeQuietly(const Gpu& gpu, const Free& free) noexcept {
  try {
    const Gpu::Scope scope(gpu);
    free();
  } catch (const std::exception&) {
    return;
  }
}

// Returns the compiled kernels: a fat binary for each source file. The build generates this function.
std::vector<const void*> KernelImages();

}  // namespace moiety::cuda
