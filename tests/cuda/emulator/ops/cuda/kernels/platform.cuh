#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/dtype.h"
#include "threads.h"

// The emulator's version of src/ops/cuda/kernels/platform.cuh, with the CUDA built-ins that the kernels use.
// With this file first on the include path, the kernels compile as plain C++.

#define MOIETY_KERNEL(name)                                                                            \
  static void name##Body(const name##Args& args);                                                      \
  extern "C" [[gnu::visibility("default")]] const emulator::Function name = {                          \
      [](const void* args) { name##Body(*static_cast<const name##Args*>(args)); }, sizeof(name##Args), \
      name##Args::kKernel.threads, name##Args::kKernel.shared_bytes, #name};                           \
  static void name##Body(const name##Args& args)
#define MOIETY_DEVICE inline
#define MOIETY_UNROLL
#define MOIETY_NO_UNROLL

// CUDA's vector types, aligned as on a GPU, so that UBSan reports a load that a GPU would fault on.
struct alignas(8) uint2 {
  std::uint32_t x, y;
};
struct alignas(16) uint4 {
  std::uint32_t x, y, z, w;
};

using emulator::blockDim;
using emulator::blockIdx;
using emulator::gridDim;
using emulator::threadIdx;

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __uint_as_float(std::uint32_t bits) { return std::bit_cast<float>(bits); }
inline std::uint32_t __float_as_uint(float value) { return std::bit_cast<std::uint32_t>(value); }
inline int __float2int_rn(float value) {
  return std::isnan(value) ? 0 : static_cast<int>(std::nearbyint(value));
}

inline std::uint32_t __byte_perm(std::uint32_t low, std::uint32_t high, std::uint32_t selectors) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  std::uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

// A plain add is atomic here, since one thread runs at a time.
template <class T>
T atomicAdd(T* sum, T value) {
  return (*sum += value) - value;
}

inline void __syncthreads() { emulator::SyncBlock(); }
inline void __syncwarp() {
  emulator::SyncWarp([](void* const*) {}, nullptr);
}

// A warp shuffle: returns the value that `lane` passed as `own`.
template <class T>
T ValueOfLane(T own, unsigned lane) {
  struct Exchange {
    T given;
    unsigned wanted;
    T got;
  } exchange{own, lane};
  emulator::SyncWarp(
      [](void* const* lanes) {
        const auto of = [&](unsigned i) { return static_cast<Exchange*>(lanes[i]); };
        for (unsigned i = 0; i < 32; ++i) of(i)->got = of(of(i)->wanted)->given;
      },
      &exchange);
  return exchange.got;
}
template <class T>
T __shfl_xor_sync(unsigned, T value, unsigned bits) {
  return ValueOfLane(value, threadIdx.x % 32 ^ bits);
}
template <class T>
T __shfl_up_sync(unsigned, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return ValueOfLane(value, lane >= distance ? lane - distance : lane);
}

namespace moiety::cuda {

template <class T>
T& Shared() {
  static emulator::SharedObject object(sizeof(T));
  return *static_cast<T*>(object.ForThisBlock());
}

template <class T>
T& LargeShared() {
  emulator::RequireLargeShared(sizeof(T));
  return Shared<T>();
}

inline void CopyAsync(void* shared, const void* global) { emulator::StartCopy(shared, global); }
inline void CommitCopies() { emulator::CommitCopies(); }
template <int kPending>
void WaitForCopies() {
  emulator::WaitForCopies(kPending);
}

template <bool kTransposed = false>
uint4 LoadMatrices(const void* row) {
  emulator::MatrixRow operands{row, kTransposed};
  emulator::SyncWarp(emulator::LoadMatrices, &operands);
  return std::bit_cast<uint4>(operands.words);
}

inline void Mma(float& c0, float& c1, float& c2, float& c3, uint4 a, uint2 b) {
  emulator::MmaOperands operands{{a.x, a.y, a.z, a.w}, {b.x, b.y}, {&c0, &c1, &c2, &c3}};
  emulator::SyncWarp(emulator::MultiplyFragments, &operands);
}

inline std::uint32_t RoundPair(float low, float high) {
  return std::uint32_t{ToBF16(high)} << 16 | ToBF16(low);
}

inline std::uint32_t FmaPairs(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  // Computes in double, where a subnormal BF16 is a normal number and so is not slow.
  const auto half = [&](int shift) {
    return static_cast<float>(double{FromBF16(a >> shift)} * FromBF16(b >> shift) + FromBF16(c >> shift));
  };
  return RoundPair(half(0), half(16));
}

inline std::uint32_t MaskAndFlip(std::uint32_t bits, std::uint32_t mask, std::uint32_t flips) {
  return (bits & mask) ^ flips;
}

template <class T>
const T* Opaque(const T* address) {
  return address;
}

inline float WidenF16(std::uint16_t bits) { return FromF16(bits); }
inline std::uint16_t RoundF16(float value) { return ToF16(value); }
inline float FastExp2(float x) { return x < -126 ? 0 : std::exp2(x); }

template <class T>
T LoadConstant(const void* address) {
  if (reinterpret_cast<std::uintptr_t>(address) % sizeof(T) != 0) emulator::Fault("a load is misaligned");
  return *static_cast<const T*>(address);
}

}  // namespace moiety::cuda
