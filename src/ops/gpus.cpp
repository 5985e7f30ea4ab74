#include "ops/gpus.h"

#include "base/error.h"

#ifdef MOIETY_HAS_CUDA
#include "ops/cuda/cuda_comm_stream.h"
#include "ops/cuda/cuda_device.h"
#endif

namespace moiety {

#ifdef MOIETY_HAS_CUDA

int CountGpus() { return cuda::Driver::Get().gpus; }

std::unique_ptr<Accelerator> OpenGpu(int index, Precision precision, std::optional<int> scratch_bytes) {
  cuda::Gpu& gpu = cuda::Gpu::Open(index);
  const auto usual = static_cast<int>(std::min<std::int64_t>(gpu.total_memory() / 64, 1 << 30));
  return std::make_unique<cuda::CudaDevice>(gpu, precision, scratch_bytes.value_or(usual));
}

std::unique_ptr<CommStream> OpenCommStream(int index) {
  return std::make_unique<cuda::CudaCommStream>(cuda::Gpu::Open(index));
}

#else

[[noreturn]] static void RefuseGpu() {
  Fail(
      "no GPU can be used: this build of moiety has no CUDA kernels; build it with a working nvcc on the "
      "PATH");
}

int CountGpus() { RefuseGpu(); }
std::unique_ptr<Accelerator> OpenGpu(int, Precision, std::optional<int>) { RefuseGpu(); }
std::unique_ptr<CommStream> OpenCommStream(int) { RefuseGpu(); }

#endif

}  // namespace moiety
