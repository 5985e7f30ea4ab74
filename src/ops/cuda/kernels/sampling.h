#pragma once

#include "ops/cuda/kernels/arguments.h"
#include "ops/token_draw.h"

namespace moiety::cuda {

// A block for each row.
struct DrawTokensArgs {
  static constexpr Kernel kKernel{"DrawTokens", 1024};
  View logits;
  const TokenDraw* draws;
  std::int32_t* tokens;
};

}  // namespace moiety::cuda
