#pragma once

#include <memory>
#include <optional>

#include "ops/accelerator.h"
#include "ops/comm_stream.h"

// The way into the CUDA back end, which a build may lack.

namespace moiety {

// At least one: where no GPU can be used, it throws an error that says why.
int CountGpus();

// By default, the scratch memory follows from the GPU's size.
std::unique_ptr<Accelerator> OpenGpu(int index, Precision precision, std::optional<int> scratch_bytes = {});
std::unique_ptr<CommStream> OpenCommStream(int index);

}  // namespace moiety
