#pragma once

#include <cstdint>

// The tile instructions. The emulated build replaces this file with plain C++.

#define MOIETY_AMX_CONFIGURE(config) asm volatile("ldtilecfg %0" : : "m"(config))
#define MOIETY_AMX_RELEASE() asm volatile("tilerelease")
#define MOIETY_AMX_ZERO(tile) asm volatile("tilezero %%tmm%c0" : : "i"(tile))
// clang-format off
#define MOIETY_AMX_LOAD(tile, rows, stride) \
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(tile), "r"(rows), "r"(std::int64_t{stride}) : "memory")
#define MOIETY_AMX_STORE(tile, rows, stride) \
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(tile), "r"(rows), "r"(std::int64_t{stride}) : "memory")
// clang-format on

// sums += inputs * weights. The inputs are signed bytes, and the weights unsigned ones in lines of a panel.
#define MOIETY_AMX_DOT(sums, inputs, weights) \
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(inputs), "i"(weights))
