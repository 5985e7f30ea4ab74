#include "ops/cuda/driver.h"

#include <dlfcn.h>

#include <cstdlib>

#include "base/error.h"

namespace moiety::cuda {
namespace {

std::string Describe(const Driver& driver, CUresult result) {
  const char* text = nullptr;
  driver.cuGetErrorString(result, &text);
  return text != nullptr ? text : fmt::format("error {}", static_cast<int>(result));
}

template <class Function>
void FindInDriver(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) Fail("no GPU can be used: the CUDA driver is too old, and lacks {}", name);
}

Driver LoadDriver() {
  const char* chosen = std::getenv("MOIETY_CUDA_DRIVER");
  void* library = dlopen(chosen != nullptr && *chosen != 0 ? chosen : "libcuda.so.1", RTLD_NOW);
  if (library == nullptr) Fail("no GPU can be used: NVIDIA's driver cannot be loaded ({})", dlerror());
  Driver driver;
  // cuda.h defines a function's name as a macro for its current version, which must expand before it is
  // quoted.
#define MOIETY_QUOTED(name) #name
#define MOIETY_FIND(name) FindInDriver(library, MOIETY_QUOTED(name), driver.name);
  MOIETY_CUDA_FUNCTIONS(MOIETY_FIND)
#undef MOIETY_FIND
#undef MOIETY_QUOTED

  CUresult result = driver.cuInit(0);
  if (result == CUDA_SUCCESS) result = driver.cuDeviceGetCount(&driver.gpus);
  if (result == CUDA_SUCCESS && driver.gpus == 0) result = CUDA_ERROR_NO_DEVICE;
  if (result != CUDA_SUCCESS) Fail("no GPU can be used: {}", Describe(driver, result));
  int version = 0;
  driver.cuDriverGetVersion(&version);
  if (version / 1000 < CUDA_VERSION / 1000) {
    Fail("no GPU can be used: the driver is for CUDA {}, but moiety was built with CUDA {}", version / 1000,
         CUDA_VERSION / 1000);
  }
  return driver;
}

}  // namespace

const Driver& Driver::Get() {
  static const Driver driver = LoadDriver();
  return driver;
}

void Check(CUresult result, std::string_view call) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) Fail<OutOfMemoryError>("the GPU is out of memory (in {})", call);
  if (result != CUDA_SUCCESS) Fail("the GPU failed in {}: {}", call, Describe(Driver::Get(), result));
}

}  // namespace moiety::cuda
