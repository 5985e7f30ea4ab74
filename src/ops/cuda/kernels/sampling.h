#pragma once

#include "ops/cuda/kernels/arguments.h"
#include "ops/sampling.h"

namespace moiety::cuda {

// A kernel that samples one token from each row of logits, with one block for each row.
struct SampleTokensArgs {
  static constexpr Kernel kKernel{"SampleTokens", 1024};
  View logits;
  const SamplerArgs* samplers;
  std::int32_t* tokens;
};

}  // namespace moiety::cuda
