#pragma once

#include "ops/cuda/kernels/arguments.h"
#include "ops/cuda/kernels/platform.cuh"

// Warp-wide and block-wide primitives: reductions, scans, loops and top-k search. All threads of the warp or
// block must make each collective call. Sums have a fixed order.

namespace moiety::cuda {

inline constexpr unsigned kAllLanes = ~0U;
using Key = unsigned long long;  // NOLINT: the type of CUDA's 64-bit atomics

MOIETY_DEVICE int Thread() { return static_cast<int>(threadIdx.x); }
MOIETY_DEVICE int Threads() { return static_cast<int>(blockDim.x); }
MOIETY_DEVICE int Lane() { return Thread() % kWarp; }
MOIETY_DEVICE int Warp() { return Thread() / kWarp; }
MOIETY_DEVICE int Warps() { return Threads() / kWarp; }
MOIETY_DEVICE int Block() { return static_cast<int>(blockIdx.x); }
MOIETY_DEVICE int Blocks() { return static_cast<int>(gridDim.x); }

MOIETY_DEVICE float Infinity() { return __uint_as_float(0x7F800000); }

struct Plus {
  template <class T>
  MOIETY_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};
struct Larger {
  template <class T>
  MOIETY_DEVICE T operator()(T a, T b) const {
    return a > b ? a : b;
  }
  MOIETY_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces `value` over the warp, and returns the result to every lane.
template <class T, class Operation>
MOIETY_DEVICE T AcrossWarp(T value, Operation operation) {
  MOIETY_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value = operation(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

// Reduces `value` over the lanes whose indices differ only in the bits from kFirstBit up to kEndBit, both
// powers of two, and returns the result to each of them.
template <int kFirstBit, int kEndBit, class Operation>
MOIETY_DEVICE float AcrossLanes(float value, Operation operation) {
  MOIETY_UNROLL
  for (int bit = kFirstBit; bit < kEndBit; bit *= 2)
    value = operation(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}

template <class T>
struct ByWarp {
  T of[kWarp];
};

// Returns an array in shared memory with the `value` of each warp's last lane, valid until the next call.
template <class T>
MOIETY_DEVICE const T* ShareByWarp(T value) {
  T* values = Shared<ByWarp<T>>().of;
  __syncthreads();
  if (Lane() == kWarp - 1) values[Warp()] = value;
  __syncthreads();
  return values;
}

// Reduces `value` over the block, and returns the result to every thread.
template <class T, class Operation>
MOIETY_DEVICE T AcrossBlock(T value, Operation operation) {
  const T* values = ShareByWarp(AcrossWarp(value, operation));
  value = values[0];
  for (int warp = 1; warp < Warps(); ++warp) value = operation(value, values[warp]);
  return value;
}

// Returns `total` plus the values of the earlier threads, and adds those of all threads to `total`.
template <class T>
MOIETY_DEVICE T Scan(T value, T& total) {
  T through = value;
  MOIETY_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (Lane() >= distance) through += earlier;
  }
  const T* sums = ShareByWarp(through);
  T before = total + through - value;
  for (int warp = 0; warp < Warps(); ++warp) {
    if (warp < Warp()) before += sums[warp];
    total += sums[warp];
  }
  return before;
}

inline constexpr int kLaneCols = kChunkCols / kWarp;

// Spreads a tensor's chunks over the grid's warps, and calls body(row, head, the lane's first column) for
// each. The lane's other columns follow kWarp apart.
template <class Body>
MOIETY_DEVICE void ForEachChunk(int rows, int heads, int cols, const Body& body) {
  const int per_head = CeilDiv(cols, kChunkCols);
  const int per_row = heads * per_head;
  for (std::int64_t chunk = Block() * Warps() + Warp(); chunk < std::int64_t{rows} * per_row;
       chunk += Blocks() * Warps()) {
    const auto within = static_cast<int>(chunk % per_row);
    body(static_cast<int>(chunk / per_row), within / per_head, within % per_head * kChunkCols + Lane());
  }
}

// Spreads a tensor's values over the grid's threads, and calls body(row, head, col) for each.
template <class Body>
MOIETY_DEVICE void ForEachValue(int rows, int heads, int cols, const Body& body) {
  ForEachChunk(rows, heads, cols, [&](int row, int head, int first) {
    MOIETY_UNROLL
    for (int i = 0; i < kLaneCols; ++i) {
      if (first + i * kWarp < cols) body(row, head, first + i * kWarp);
    }
  });
}

// Returns the last index in [0, count) for which `holds` is true, or 0 if there is none. `holds` must be true
// up to some index and false after it.
template <class Predicate>
MOIETY_DEVICE int LastWhere(int count, const Predicate& holds) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    const bool is_early = holds(middle);
    low = is_early ? middle : low;
    high = is_early ? high : middle;
  }
  return low;
}

// A sort key packs a value and its index: the larger value has the larger key, and of equal values the one
// with the lower index. NaN counts as the least value. No value's key is 0.
inline constexpr int kIndexBits = 24;
inline constexpr int kKeyBits = 32 + kIndexBits;
MOIETY_DEVICE Key IndexKey(int index) { return ~index & ((1 << kIndexBits) - 1); }
MOIETY_DEVICE int IndexOf(Key key) { return static_cast<int>(IndexKey(static_cast<int>(key))); }
MOIETY_DEVICE Key KeyOf(float value, int index) {
  const std::uint32_t bits = __float_as_uint(value == value ? value + 0.0F : -Infinity());
  return Key{bits >> 31 != 0 ? ~bits : bits | 1U << 31} << kIndexBits | IndexKey(index);
}

// An item of FindThreshold: a sort key and its weight.
struct Weighted {
  Key key;
  Key weight;
};

// A radix select. Returns the largest key at which the weights of items [0, count), summed from the largest
// key down, reach `target`. `target` must be from 1 to the total weight. Weights are integers, so that the
// order of the atomic sums does not matter.
template <class Item>
MOIETY_DEVICE Key FindThreshold(int count, int key_bits, Key target, const Item& item) {
  constexpr int kBins = 256;
  struct Search {
    Key bins[kBins];
    int bin;
    Key above;
  };
  auto& search = Shared<Search>();
  Key found = 0;
  for (int shift = key_bits - 8; shift >= 0; shift -= 8) {
    for (int bin = Thread(); bin < kBins; bin += Threads()) search.bins[bin] = 0;
    __syncthreads();
    // Most items fall into a few bins, so a thread adds a run of them at once.
    Weighted run{0, 0};
    for (int i = Thread(); i < count; i += Threads()) {
      const Weighted next = item(i);
      if (next.key >> shift >> 8 != found || next.weight == 0) continue;
      const Key bin = (next.key >> shift) % kBins;
      if (bin != run.key && run.weight != 0) atomicAdd(&search.bins[run.key], run.weight);
      run = {bin, (bin == run.key ? run.weight : 0) + next.weight};
    }
    if (run.weight != 0) atomicAdd(&search.bins[run.key], run.weight);
    __syncthreads();
    if (Thread() == 0) {
      int bin = kBins - 1;
      Key above = 0;
      for (; bin > 0 && above + search.bins[bin] < target; --bin) above += search.bins[bin];
      search.bin = bin;
      search.above = above;
    }
    __syncthreads();
    found = found << 8 | search.bin;
    target -= search.above;
  }
  return found;
}

}  // namespace moiety::cuda
