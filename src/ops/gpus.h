#pragma once

#include <memory>
#include <optional>

#include "ops/accelerator.h"
#include "ops/comm_stream.h"

// The entry points of the CUDA back end, which a build may lack.

namespace moiety {

// The widest heads whose tiles fit in a block's shared memory.
inline constexpr int kMostGpuHeadCols = 576;
inline constexpr int kMostGpuIndexCols = 128;

// Returns the number of GPUs, which is at least one. If no GPU can be used, throws an error that says why.
int CountGpus();

// Opens a GPU as a device. `scratch_bytes` defaults to 1/64 of the GPU's memory, at most 1 GiB.
std::unique_ptr<Accelerator> OpenGpu(int index, Precision precision, std::optional<int> scratch_bytes = {});
std::unique_ptr<CommStream> OpenCommStream(int index);

}  // namespace moiety
