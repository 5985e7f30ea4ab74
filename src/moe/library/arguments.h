#pragma once

#include "base/split.h"
#include "checkpoint/checkpoint.h"
#include "moe/moe_config.h"
#include "moiety/moe.h"

// Conversions from the library's public types to the engine's. Each function checks what it converts.

namespace moiety::moe {

// A SimulatedRouting, as Device::ForceRouting takes it.
struct Simulation {
  ForcedRouting kind;
  std::uint64_t first_token;
};

[[noreturn]] void RefuseShape(std::string_view name, const Array& array, std::string_view wanted);
DType TypeOf(const Array& array);
// Returns a view of some rows of a [tokens, cols] array.
Tensor ViewOf(const Array& array, Range rows);
// Throws unless the array is 2-D floats, with any sizes that are given. Returns its number of rows.
int CheckRows(std::string_view name, const Array& array, std::optional<int> rows, std::optional<int> cols);

RouterConfig ConfigOf(const RouterOptions& options, std::int64_t experts);
moiety::Activation ConfigOf(const Activation& activation);
Simulation ConfigOf(const SimulatedRouting& routing);
// Throws unless there is one id per token, within the vocabulary. Without a vocabulary, the ids are not read.
void CheckTokenIds(std::span<const std::int32_t> ids, int tokens, std::optional<int> vocabulary);
DeviceInts ViewOf(std::span<const std::int32_t> ints);

}  // namespace moiety::moe
