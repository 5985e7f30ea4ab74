#pragma once

#include <cstdint>

#include "ops/cpu/amx_assembly.h"

// Intel's tile registers, as the integer GEMM uses them. Their sums are exact, so they give VNNI's bits.

namespace moiety::cpu {

// The rows of inputs that a tile holds.
inline constexpr int kAmxRows = 16;

// The tile registers. There are sums and weights for each of two panels.
enum AmxTile { kSumsTile = 0, kWeightsTile = 2, kInputsTile = 4 };

// The operand of `ldtilecfg`. A product takes one step of 32 columns, which is how inputs are staged.
struct alignas(64) AmxConfig {
  std::uint8_t palette = 1;
  std::uint8_t start_row = 0;
  std::uint8_t reserved[14] = {};
  std::uint16_t row_bytes[16] = {64, 64, 64, 64, 32};
  std::uint8_t rows[16] = {kAmxRows, kAmxRows, 8, 8, kAmxRows};
};

// Returns whether a product on the tiles equals that of VNNI. The process must be allowed to use them.
bool AmxMatchesVnni();

}  // namespace moiety::cpu
