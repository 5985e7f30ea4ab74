#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

// The emulator's scheduler, which runs a kernel's threads as fibers, one block at a time. Blocks, warps and
// lanes run in shuffled order, and a warp runs as far ahead of the others as the barriers let it, so a
// missing barrier shows as a wrong result.

namespace emulator {

struct Index {
  unsigned x = 1;
  unsigned y = 1;
  unsigned z = 1;
};
// The running thread's indices and its launch's dimensions, under CUDA's names.
inline Index threadIdx, blockIdx, blockDim, gridDim;

// A kernel compiled for the CPU, which is what a CUfunction points to.
struct Function {
  void (*body)(const void* args);
  std::size_t args_bytes;
  int threads;
  int shared_bytes;
  const char* name;
};

void Run(const Function& function, Index grid, const void* args);

// Prints `what` and the last kernel's name, and ends the process.
[[noreturn]] void Fault(const char* what);

void SyncBlock();
// A warp barrier. When all 32 lanes have arrived with the same `resolve`, calls it once, with their operands.
void SyncWarp(void (*resolve)(void* const* lanes), void* operands);

// One lane's fragments for an mma instruction.
struct MmaOperands {
  std::uint32_t a[4];
  std::uint32_t b[2];
  float* c[4];
};
// Emulates mma.m16n8k16 on the MmaOperands of a warp's lanes.
void MultiplyFragments(void* const* lanes);

// One lane's operands for an ldmatrix instruction.
struct MatrixRow {
  const void* address;
  bool is_transposed;
  std::uint32_t words[4];
};
// Emulates ldmatrix.x4 on the MatrixRows of a warp's lanes.
void LoadMatrices(void* const* lanes);

// The running thread's cp.async instructions. A copy poisons its target at once, and arrives only when it is
// waited for.
void StartCopy(void* target, const void* source);
void CommitCopies();
void WaitForCopies(int pending_groups);

// Faults unless the running kernel has this much dynamic shared memory.
void RequireLargeShared(std::size_t bytes);

// The byte that fills uninitialised memory: NaN in every float type, and -1 as an index.
inline constexpr std::byte kPoison{0xFF};

// The storage of one __shared__ variable.
class SharedObject {
 public:
  explicit SharedObject(std::size_t bytes) : bytes_(bytes) {}

  // Returns the storage, which is poisoned at each block's first call.
  void* ForThisBlock();

 private:
  std::vector<std::byte> bytes_;
  std::uint64_t block_ = 0;
};

}  // namespace emulator
