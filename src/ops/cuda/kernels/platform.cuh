#pragma once

#include <cstdint>

// The macros and PTX that the kernels need beyond CUDA's built-ins. The tests' emulator has its own version
// of this file.

#define MOIETY_KERNEL(name)                                                         \
  extern "C" __global__ __launch_bounds__(name##Args::kKernel.threads,              \
                                          name##Args::kKernel.resident_blocks) void \
  name(const __grid_constant__ name##Args args)
#define MOIETY_DEVICE __device__ __forceinline__
#define MOIETY_UNROLL _Pragma("unroll")
#define MOIETY_NO_UNROLL _Pragma("unroll 1")

namespace moiety::cuda {

// Returns the block's one object of type T in shared memory. It is not initialised.
template <class T>
MOIETY_DEVICE T& Shared() {
  __shared__ T object;
  return object;
}

// Returns the block's object in dynamic shared memory, which may exceed the 48 KiB of Shared. A kernel has
// one at most, and states its size in Kernel::shared_bytes.
template <class T>
MOIETY_DEVICE T& LargeShared() {
  extern __shared__ uint4 large_shared[];
  return *reinterpret_cast<T*>(large_shared);
}

MOIETY_DEVICE std::uint32_t SharedAddress(const void* shared) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(shared));
}

// Starts to copy 16 bytes from global to shared memory. Both addresses must be multiples of 16.
MOIETY_DEVICE void CopyAsync(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(SharedAddress(shared)), "l"(global)
               : "memory");
}

// Makes a group of the thread's copies since the last call.
MOIETY_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for the thread's groups of copies, but for the latest kPending. Other threads see them after a
// barrier.
template <int kPending>
MOIETY_DEVICE void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8 x 8 matrices of 16-bit values from shared memory, for a warp. Lane 8 m + r gives the address
// of row r of matrix m, a multiple of 16. Word m of lane 4 r + c has columns 2 c and 2 c + 1 of that row, or
// if transposed, column r of rows 2 c and 2 c + 1.
template <bool kTransposed = false>
MOIETY_DEVICE uint4 LoadMatrices(const void* row) {
  uint4 words;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(SharedAddress(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(SharedAddress(row))
                 : "memory");
  }
  return words;
}

// c += a b, for a warp's 16 x 16 `a` and 16 x 8 `b` in BF16. The PTX manual has the layout, as m16n8k16.
MOIETY_DEVICE void Mma(float& c0, float& c1, float& c2, float& c3, uint4 a, uint2 b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Returns a * b + c, on pairs of BF16.
MOIETY_DEVICE std::uint32_t FmaPairs(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  std::uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Returns (bits & mask) ^ flips in one instruction. With two constants the compiler would take two.
MOIETY_DEVICE std::uint32_t MaskAndFlip(std::uint32_t bits, std::uint32_t mask, std::uint32_t flips) {
  std::uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flips));
  return result;
}

// Returns a global address whose origin the compiler cannot see, so that it keeps the address in registers
// and does not work it out again in each pass of a loop.
template <class T>
MOIETY_DEVICE const T* Opaque(const T* address) {
  asm("" : "+l"(address));
  return address;
}

// Rounds two floats to a pair of BF16.
MOIETY_DEVICE std::uint32_t RoundPair(float low, float high) {
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

MOIETY_DEVICE float WidenF16(std::uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Returns 2^x, to 2 units in the last place and exactly at 0. A subnormal result is 0.
MOIETY_DEVICE float FastExp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

MOIETY_DEVICE std::uint16_t RoundF16(float value) {
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Loads through the read-only cache, from global memory that the kernel does not write.
template <class T>
MOIETY_DEVICE T LoadConstant(const void* address) {
  return __ldg(static_cast<const T*>(address));
}

}  // namespace moiety::cuda
