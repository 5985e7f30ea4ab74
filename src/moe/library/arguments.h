#pragma once

#include "base/split.h"
#include "checkpoint/checkpoint.h"
#include "moe/moe_config.h"
#include "moiety/moe.h"

// Conversions from the library's public types to the engine's. Each function checks what it converts.

namespace moiety::moe {

DType TypeOf(const Array& array);
// Returns a view of some rows of a [tokens, cols] array.
Tensor ViewOf(const Array& array, Range rows);
// Throws unless the array is 2-D, with any sizes that are given. Returns its number of rows.
int CheckRows(std::string_view name, const Array& array, std::optional<int> rows, std::optional<int> cols);

RouterConfig ConfigOf(const RouterOptions& options, std::int64_t experts);
// Throws unless there is one id per token, within the vocabulary. Without a vocabulary, the ids are not read.
void CheckTokenIds(std::span<const std::int32_t> ids, int tokens, std::optional<int> vocabulary);
DeviceInts ViewOf(std::span<const std::int32_t> ints);

// A layer that the caller gives as tensors, converted to a config and the tensors of an in-memory checkpoint.
struct GivenLayer {
  GivenLayer(const Tensors& tensors, const RouterOptions& router, const Activation& activation);

  MoeConfig config;
  std::vector<StoredTensor> stored;
};

}  // namespace moiety::moe
