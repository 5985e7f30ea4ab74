// The emulated driver's devices, contexts, modules and memory shared between processes. MOIETY_EMULATED_GPUS
// sets the number of GPUs.

#include "driver.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace emulator {
namespace {

thread_local int contexts = 0;

int GpuCount() {
  const char* count = std::getenv("MOIETY_EMULATED_GPUS");
  return count == nullptr ? 1 : std::atoi(count);
}

void* OwnLibrary() {
  Dl_info info;
  dladdr(reinterpret_cast<void*>(&GpuCount), &info);
  return dlopen(info.dli_fname, RTLD_NOW);
}

}  // namespace

std::recursive_mutex& Lock() {
  static auto& mutex = *new std::recursive_mutex;
  return mutex;
}
Memory& DeviceMemory() {
  static auto& memory = *new Memory;
  return memory;
}
bool HasContext() { return contexts > 0; }

}  // namespace emulator

using emulator::Bytes;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuInit(unsigned) { return emulator::GpuCount() > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult result, const char** text) {
  *text = result == CUDA_ERROR_NO_DEVICE ? "no CUDA-capable device is detected" : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) { return *count = emulator::GpuCount(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return *uuid = {{static_cast<char>(device)}}, CUDA_SUCCESS;
}
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  return *bytes = emulator::Memory::kTotalBytes, CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  // Report one SM, so that every kernel's blocks must loop.
  *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 8
           : which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT   ? 1
                                                                 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = nullptr, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext) { return ++emulator::contexts, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return --emulator::contexts, CUDA_SUCCESS; }

// The image must be a fat binary, but the kernels that run are this library's own.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  EMULATED_CALL();
  *module = static_cast<CUmodule>(emulator::OwnLibrary());
  return *static_cast<const std::uint32_t*>(image) == 0xBA55ED50 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  EMULATED_CALL();
  *function = static_cast<CUfunction>(dlsym(module, name));
  return *function != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  EMULATED_CALL();
  *free = emulator::DeviceMemory().free_bytes();
  return cuDeviceTotalMem(total, 0);
}
CUresult cuMemAllocHost(void** address, size_t bytes) {
  EMULATED_CALL();
  *address = std::memset(std::malloc(bytes), 0xFF, bytes);
  return CUDA_SUCCESS;
}
CUresult cuMemFreeHost(void* address) { return std::free(address), CUDA_SUCCESS; }

// A handle is the descriptor of a memory file, which lives as long as anybody has it open or mapped.
constexpr size_t kGranule = 2 << 20;
CUresult cuMemGetAllocationGranularity(size_t* granule, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return *granule = kGranule, CUDA_SUCCESS;
}
// MOIETY_EMULATED_NO_EXPORT emulates a system that cannot export memory, such as WSL2.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*,
                     unsigned long long) {
  if (std::getenv("MOIETY_EMULATED_NO_EXPORT") != nullptr) return CUDA_ERROR_NOT_SUPPORTED;
  if (bytes % kGranule != 0) return CUDA_ERROR_INVALID_VALUE;
  const int fd = memfd_create("emulated-gpu", MFD_CLOEXEC);
  *handle = fd;
  return ftruncate(fd, static_cast<off_t>(bytes)) == 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return close(static_cast<int>(handle)), CUDA_SUCCESS;
}
CUresult cuMemExportToShareableHandle(void* fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType, unsigned long long) {
  return *static_cast<int*>(fd) = dup(static_cast<int>(handle)), CUDA_SUCCESS;
}
// MOIETY_EMULATED_ISOLATION emulates GPUs without peer access.
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* fd,
                                        CUmemAllocationHandleType) {
  if (std::getenv("MOIETY_EMULATED_ISOLATION") != nullptr) return CUDA_ERROR_INVALID_DEVICE;
  return *handle = dup(static_cast<int>(reinterpret_cast<std::intptr_t>(fd))), CUDA_SUCCESS;
}
CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  *pointer =
      reinterpret_cast<CUdeviceptr>(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  return CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr pointer, size_t bytes) {
  return munmap(Bytes(pointer), bytes), CUDA_SUCCESS;
}
CUresult cuMemMap(CUdeviceptr pointer, size_t bytes, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  const auto fd = static_cast<int>(handle);
  if (lseek(fd, 0, SEEK_END) != static_cast<off_t>(bytes)) return CUDA_ERROR_INVALID_VALUE;
  const void* mapped = mmap(Bytes(pointer), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, fd, 0);
  return mapped == Bytes(pointer) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemSetAccess(CUdeviceptr pointer, size_t bytes, const CUmemAccessDesc* rights, size_t) {
  EMULATED_CALL();
  const bool writes = rights->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  emulator::DeviceMemory().SetShared(Bytes(pointer), bytes, PROT_READ | (writes ? PROT_WRITE : 0));
  return CUDA_SUCCESS;
}
CUresult cuMemUnmap(CUdeviceptr pointer, size_t bytes) {
  EMULATED_CALL();
  emulator::DeviceMemory().SetShared(Bytes(pointer), bytes, 0);
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
