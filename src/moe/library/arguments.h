#pragma once

#include "base/split.h"
#include "checkpoint/checkpoint.h"
#include "moe/moe_config.h"
#include "moiety/moe.h"

// The library's public types as the engine's. Each function checks what it converts.

namespace moiety::moe {

DType TypeOf(const Array& array);
// Rows [first, first + count) of a [T, cols] array.
Tensor ViewOf(const Array& array, Range rows);
// Returns T.
int CheckRows(std::string_view name, const Array& array, std::optional<int> rows, std::optional<int> cols);

RouterConfig ConfigOf(const RouterOptions& options, std::int64_t experts);
// Without a vocabulary, the ids are not read.
void CheckTokenIds(std::span<const std::int32_t> ids, int tokens, std::optional<int> vocabulary);
DeviceInts ViewOf(std::span<const std::int32_t> ints);

// A layer that is given as tensors.
struct GivenLayer {
  GivenLayer(const Tensors& tensors, const RouterOptions& router, const Activation& activation);

  MoeConfig config;
  std::vector<StoredTensor> stored;
};

}  // namespace moiety::moe
