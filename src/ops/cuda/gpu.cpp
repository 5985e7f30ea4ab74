#include "ops/cuda/gpu.h"

#include <fcntl.h>

#include <map>

#include "base/require.h"

namespace moiety::cuda {

Gpu& Gpu::Open(int index) {
  RequireRange("the GPU's number", index, 0, Driver::Get().gpus - 1);
  static std::mutex mutex;
  // Never destroyed: buffers may outlive the static objects.
  static auto& opened = *new std::map<int, Gpu*>;
  const std::lock_guard lock(mutex);
  Gpu*& gpu = opened[index];
  if (gpu == nullptr) gpu = new Gpu(index);
  return *gpu;
}

Gpu::Gpu(int index) {
  MOIETY_CUDA(cuDeviceGet, &device_, index);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    MOIETY_CUDA(cuDeviceGetAttribute, &value, which, device_);
    return value;
  };
  const int major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  architecture_ = fmt::format("sm_{}{}", major, attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  if (major < 8)
    Fail("GPU {} cannot be used: it is {}, and moiety needs sm_80 or later", index, architecture_);
  processors_ = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  CUuuid uuid;
  MOIETY_CUDA(cuDeviceGetUuid, &uuid, device_);
  for (const char byte : uuid.bytes) identity_ += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  std::size_t total = 0;
  MOIETY_CUDA(cuDeviceTotalMem, &total, device_);
  total_memory_ = static_cast<std::int64_t>(total);

  MOIETY_CUDA(cuDevicePrimaryCtxRetain, &context_, device_);
  const Scope scope(*this);
  for (const void* image : KernelImages()) MOIETY_CUDA(cuModuleLoadData, &modules_.emplace_back(), image);
}

std::int64_t Gpu::FreeMemory() const {
  const Scope scope(*this);
  std::size_t free = 0;
  std::size_t total = 0;
  MOIETY_CUDA(cuMemGetInfo, &free, &total);
  return static_cast<std::int64_t>(free);
}

CUfunction Gpu::Find(const Kernel& kernel) {
  const std::lock_guard lock(mutex_);
  if (const auto known = functions_.find(&kernel); known != functions_.end()) return known->second;
  const Scope scope(*this);
  for (CUmodule module : modules_) {
    CUfunction function = nullptr;
    const CUresult result = Driver::Get().cuModuleGetFunction(&function, module, kernel.name);
    if (result == CUDA_ERROR_NOT_FOUND) continue;
    Check(result, kernel.name);
    if (kernel.shared_bytes > 0)
      MOIETY_CUDA(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                  kernel.shared_bytes);
    return functions_[&kernel] = function;
  }
  Fail("the kernel {} is missing from this build", kernel.name);
}

CUmemAllocationProp Gpu::SharedProperties() const {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device_};
  return properties;
}

std::size_t Gpu::SharedSize(std::int64_t bytes) const {
  const CUmemAllocationProp properties = SharedProperties();
  std::size_t granule = 0;
  MOIETY_CUDA(cuMemGetAllocationGranularity, &granule, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  return RoundUp<std::size_t>(std::max<std::int64_t>(bytes, 1), granule);
}

// A mapping holds a reference to the memory, so it stays valid if the exporting peer dies.
DeviceMemory Gpu::Map(CUmemGenericAllocationHandle handle, std::int64_t bytes,
                      CUmemAccess_flags access) const {
  struct Mapped {
    ~Mapped() {
      FreeQuietly(gpu, [&] {
        if (is_mapped) MOIETY_CUDA(cuMemUnmap, address, size);
        if (address != 0) MOIETY_CUDA(cuMemAddressFree, address, size);
        MOIETY_CUDA(cuMemRelease, handle);
      });
    }

    const Gpu& gpu;
    CUmemGenericAllocationHandle handle;
    std::size_t size = 0;
    CUdeviceptr address = 0;
    bool is_mapped = false;
  };
  const std::shared_ptr<Mapped> mapped(new Mapped{*this, handle});
  mapped->size = SharedSize(bytes);
  MOIETY_CUDA(cuMemAddressReserve, &mapped->address, mapped->size, 0, 0, 0);
  MOIETY_CUDA(cuMemMap, mapped->address, mapped->size, 0, handle, 0);
  mapped->is_mapped = true;
  const CUmemAccessDesc rights{SharedProperties().location, access};
  MOIETY_CUDA(cuMemSetAccess, mapped->address, mapped->size, &rights, 1);
  return {{AddressOf(mapped->address), bytes}, mapped};
}

ExportedMemory Gpu::Export(std::int64_t bytes) const {
  const Scope scope(*this);
  const CUmemAllocationProp properties = SharedProperties();
  CUmemGenericAllocationHandle handle = 0;
  MOIETY_CUDA(cuMemCreate, &handle, SharedSize(bytes), &properties, 0);
  DeviceMemory memory = Map(handle, bytes, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  int fd = -1;
  MOIETY_CUDA(cuMemExportToShareableHandle, &fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  return {std::move(memory), FileDescriptor(fd)};
}

DeviceMemory Gpu::Import(const FileDescriptor& handle, std::int64_t bytes) const {
  const Scope scope(*this);
  CUmemGenericAllocationHandle imported = 0;
  MOIETY_CUDA(cuMemImportFromShareableHandle, &imported, AddressOf(handle.get()),
              CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  return Map(imported, bytes, CU_MEM_ACCESS_FLAGS_PROT_READ);
}

std::shared_ptr<std::byte> Gpu::AllocatePinned(std::int64_t bytes) const {
  const Scope scope(*this);
  void* address = nullptr;
  MOIETY_CUDA(cuMemAllocHost, &address, bytes);
  return {static_cast<std::byte*>(address),
          [this](std::byte* pinned) { FreeQuietly(*this, [=] { MOIETY_CUDA(cuMemFreeHost, pinned); }); }};
}

}  // namespace moiety::cuda
