#pragma once

// The instructions of dot-inl.h for AVX-512, on raw vectors. The emulated build has a twin of this file.

// sum += the products within each 32-bit lane.
#define MOIETY_AVX512_DOT(instruction, sum, a, b) asm(#instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))

// The same, with four bytes of memory as every lane of `b`.
#define MOIETY_AVX512_DOT_WITH_WORD(instruction, sum, a, word) \
  asm(#instruction " %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(a), "m"(word))

// Each byte of `indices` becomes that byte of the 128 in `low` and `high`.
#define MOIETY_AVX512_LOOK_UP(indices, low, high) \
  asm("vpermi2b %2, %1, %0" : "+v"(indices) : "v"(low), "vm"(high))
