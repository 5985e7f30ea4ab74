#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

// Runs a kernel's threads as fibers, one block at a time. Blocks, warps and lanes come in shuffled order, and
// a warp runs as far ahead of the others as the barriers let it: a missing one shows as a wrong result.

namespace emulator {

struct Index {
  unsigned x = 1;
  unsigned y = 1;
  unsigned z = 1;
};
// Of the running thread, under CUDA's names.
inline Index threadIdx, blockIdx, blockDim, gridDim;

struct Function {
  void (*body)(const void* args);
  std::size_t args_bytes;
  int threads;
  const char* name;
};

void Run(const Function& function, Index grid, const void* args);

// Ends the process.
[[noreturn]] void Fault(const char* what);

void MeetBlock();
// When all 32 lanes have come with the same `resolve`, it is called once, with their operands.
void MeetWarp(void (*resolve)(void* const* lanes), void* operands);

struct MmaOperands {
  std::uint32_t a[4];
  std::uint32_t b[2];
  float* c[4];
};
void MultiplyFragments(void* const* lanes);

// Bits that are NaN in every float type, and -1 as an index.
inline constexpr std::byte kPoison{0xFF};

class SharedObject {
 public:
  explicit SharedObject(std::size_t bytes) : bytes_(bytes) {}

  // Poisoned at a block's first call.
  void* ForThisBlock();

 private:
  std::vector<std::byte> bytes_;
  std::uint64_t block_ = 0;
};

}  // namespace emulator
