#pragma once

#include <vector>

#include "checkpoint/checkpoint.h"
#include "moe/moe_config.h"
#include "moiety/moe.h"

namespace moiety::moe {

// A layer that the caller gives as tensors, converted to a config and the parts of an in-memory checkpoint.
// The constructor refuses any tensor that the loader would not read.
struct GivenLayer {
  GivenLayer(const Tensors& tensors, const RouterOptions& router, const Activation& activation,
             const TensorFormat& format);

  MoeConfig config;
  std::vector<StoredTensor> stored;
  QuantScheme quantization;
};

}  // namespace moiety::moe
