#pragma once

#include "ops/cuda/kernels/block.cuh"

// Reading, rounding and writing the values of rows.

namespace moiety::cuda {

template <class T = float>
MOIETY_DEVICE T* As(std::byte* bytes) {
  return reinterpret_cast<T*>(bytes);
}
template <class T = float>
MOIETY_DEVICE const T* As(const std::byte* bytes) {
  return reinterpret_cast<const T*>(bytes);
}

// Reads a peer's memory exactly once, so that the value that was checked is the value that is used.
MOIETY_DEVICE int ReadOnce(const std::int32_t& shared) {
  return *static_cast<const volatile std::int32_t*>(&shared);
}

MOIETY_DEVICE float LowOf(std::uint32_t pair) { return __uint_as_float(pair << 16); }
MOIETY_DEVICE float HighOf(std::uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000); }

MOIETY_DEVICE float WidenE4M3(std::uint32_t code) {
  if ((code & 0x7F) == 0x7F) return __uint_as_float(0x7FC00000);
  return __uint_as_float((code & 0x80) << 24 | (code & 0x7F) << 20) * 0x1p120F;
}

// Rounds to FP8 E4M3, to nearest even, and saturates.
MOIETY_DEVICE std::uint32_t RoundE4M3(float value) {
  if (value != value) return 0x7F;
  const std::uint32_t sign = __float_as_uint(value) >> 31 << 7;
  const float magnitude = fminf(fabsf(value), 448);
  if (magnitude < 0x1p-6F) return sign | static_cast<std::uint32_t>(rintf(magnitude * 512));
  const std::uint32_t bits = __float_as_uint(magnitude);
  return sign | (((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3));
}

// Returns one value of a row as fp32. `dtype` must not be a scaled type.
MOIETY_DEVICE float Load(const std::byte* row, DType dtype, int col) {
  if (dtype == DType::kF32) return As(row)[col];
  if (dtype == DType::kBF16) return LowOf(As<std::uint16_t>(row)[col]);
  if (dtype == DType::kF16) return WidenF16(As<std::uint16_t>(row)[col]);
  return WidenE4M3(As<std::uint8_t>(row)[col]);
}

MOIETY_DEVICE void Store(float value, std::byte* row, DType dtype, int col) {
  if (dtype == DType::kF32) {
    As(row)[col] = value;
  } else if (dtype == DType::kF8E4M3) {
    As<std::uint8_t>(row)[col] = RoundE4M3(value);
  } else {
    As<std::uint16_t>(row)[col] = dtype == DType::kF16 ? RoundF16(value) : RoundPair(value, 0);
  }
}

// Returns one value of a row of `cols` values as fp32, for any type. Scaled types are dequantised.
MOIETY_DEVICE float LoadAny(const std::byte* row, DType dtype, int cols, int col) {
  if (!IsScaled(dtype)) return Load(row, dtype, col);
  const float code = dtype == DType::kScaledF8 ? WidenE4M3(As<std::uint8_t>(row)[col])
                                               : static_cast<float>(As<std::int8_t>(row)[col]);
  return code * As(row + RoundUp(cols, 4))[col / kScaledCols];
}

// One lane's share of a chunk of kChunkCols columns. The warp holds the whole chunk.
struct Chunk {
  // Returns the whole chunk's largest magnitude. A NaN wins, since its bits are larger than any number's.
  MOIETY_DEVICE float LargestMagnitude() const {
    std::uint32_t largest = 0;
    MOIETY_UNROLL
    for (const float value : of) largest = Larger()(largest, __float_as_uint(value) & 0x7FFFFFFF);
    return __uint_as_float(AcrossWarp(largest, Larger()));
  }

  // Returns the quantisation scale that maps the chunk's largest magnitude to `limit`.
  MOIETY_DEVICE float Scale(float limit) const {
    const float scale = LargestMagnitude() / limit;
    return scale < 0x1p-120F ? 0x1p-120F : scale;
  }

  MOIETY_DEVICE void Add(const Chunk& term, float weight) {
    MOIETY_UNROLL
    for (int i = 0; i < kLaneCols; ++i) of[i] = fmaf(term.of[i], weight, of[i]);
  }

  // Applies the Hadamard transform to each 64 columns.
  MOIETY_DEVICE void Rotate() {
    MOIETY_UNROLL
    for (float& value : of) {
      MOIETY_UNROLL
      for (int distance = 1; distance < kWarp; distance *= 2)
        value = __shfl_xor_sync(kAllLanes, value, distance) + ((Lane() & distance) == 0 ? value : -value);
    }
    MOIETY_UNROLL
    for (int i = 0; i < kLaneCols; i += 2) {
      const float difference = of[i] - of[i + 1];
      of[i] = (of[i] + of[i + 1]) * 0.125F;
      of[i + 1] = difference * 0.125F;
    }
  }

  float of[kLaneCols];
};

// Returns a chunk with read(col) for each of the lane's columns, and zeros from `cols` on.
template <class Read>
MOIETY_DEVICE Chunk ReadChunk(int first, int cols, const Read& read) {
  Chunk chunk;
  MOIETY_UNROLL
  for (int i = 0; i < kLaneCols; ++i) chunk.of[i] = first + i * kWarp < cols ? read(first + i * kWarp) : 0.0F;
  return chunk;
}

// Calls write(col, value) for each of the lane's columns below `cols`.
template <class Write>
MOIETY_DEVICE void WriteChunk(const Chunk& chunk, int first, int cols, const Write& write) {
  MOIETY_UNROLL
  for (int i = 0; i < kLaneCols; ++i) {
    if (first + i * kWarp < cols) write(first + i * kWarp, chunk.of[i]);
  }
}

}  // namespace moiety::cuda
