#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/block_types.h"

namespace moiety {

// Returns some blocks of dummy weights, whose size keeps the activations' magnitude in a matrix of `cols`
// columns. Their number is prime, so that rows differ when the blocks are repeated.
std::vector<std::uint8_t> MakeDummyBlocks(const BlockType& type, std::int64_t cols);

}  // namespace moiety
