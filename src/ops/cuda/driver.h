#pragma once

#include <cuda.h>

#include <string_view>

// clang-format off
#define MOIETY_CUDA_FUNCTIONS(X)                                                                         \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString)                                                    \
  X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetAttribute) X(cuDeviceGetUuid) X(cuDeviceTotalMem)      \
  X(cuDevicePrimaryCtxRetain) X(cuCtxPushCurrent) X(cuCtxPopCurrent)                                     \
  X(cuModuleLoadData) X(cuModuleGetFunction) X(cuLaunchKernel) X(cuLaunchHostFunc) X(cuFuncSetAttribute) \
  X(cuMemGetInfo) X(cuMemAllocAsync) X(cuMemFreeAsync) X(cuMemsetD8Async)                                \
  X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemcpyAsync) X(cuMemAllocHost) X(cuMemFreeHost)      \
  X(cuMemGetAllocationGranularity) X(cuMemCreate) X(cuMemRelease) X(cuMemExportToShareableHandle)        \
  X(cuMemImportFromShareableHandle) X(cuMemAddressReserve) X(cuMemAddressFree) X(cuMemMap) X(cuMemUnmap) \
  X(cuMemSetAccess)                                                                                      \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamWaitEvent)                       \
  X(cuStreamWaitValue32) X(cuStreamWriteValue32)                                                         \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord)                                                    \
  X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuStreamIsCapturing)                                   \
  X(cuGraphInstantiateWithFlags) X(cuGraphDestroy) X(cuGraphLaunch) X(cuGraphExecDestroy)
// clang-format on

// Calls a function of the driver, and throws if it fails.
#define MOIETY_CUDA(function, ...) \
  ::moiety::cuda::Check(::moiety::cuda::Driver::Get().function(__VA_ARGS__), #function)

namespace moiety::cuda {

// A table of the CUDA driver's functions. The driver is loaded when a GPU is first asked for, so that one
// package runs with a driver and without. MOIETY_CUDA_DRIVER names a library to load in place of
// libcuda.so.1.
struct Driver {
  // Returns the table, loading the driver at the first call. Throws if there is no driver or no GPU.
  static const Driver& Get();

  int gpus = 0;
#define MOIETY_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT: a name takes no parentheses
  MOIETY_CUDA_FUNCTIONS(MOIETY_DECLARE)
#undef MOIETY_DECLARE
};

// Throws unless `result` is success, naming `call` in the message.
void Check(CUresult result, std::string_view call);

inline CUdeviceptr DevicePointer(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }
inline std::byte* AddressOf(CUdeviceptr pointer) {
  return reinterpret_cast<std::byte*>(pointer);  // NOLINT: the driver's pointers are integers
}

}  // namespace moiety::cuda
