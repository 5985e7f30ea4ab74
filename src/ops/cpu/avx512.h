#pragma once

// The AVX-512 assembly of dot-inl.h, on raw vectors. The emulated build replaces this file with plain C++.

// sum += the products within each 32-bit lane.
#define MOIETY_AVX512_DOT(instruction, sum, a, b) asm(#instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))

#define MOIETY_AVX512_TO_BF16(halves, floats) asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(floats))

// Replaces each byte of `indices` with the byte that it indexes among the 128 in `low` and `high`.
#define MOIETY_AVX512_LOOK_UP(indices, low, high) \
  asm("vpermi2b %2, %1, %0" : "+v"(indices) : "v"(low), "vm"(high))
