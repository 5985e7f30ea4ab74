#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/gemm_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

// How far ahead of its use a panel is fetched. The hardware prefetcher stops at page boundaries and starts
// slowly, which shows on panels of a few pages.
constexpr int kPrefetchBytes = 1024;

// What a register tile works on: a few rows of `x`, and `kVectors` vectors of neighbouring outputs.
struct Tile {
  StagedRows x;
  const std::byte* panel;  // The panel of the first output.
  std::int64_t panel_bytes;
  int panel_row;  // Its row there; not 0 only if a tile is narrower than a panel.
  int cols;
  int group_cols;
  FloatRows out;

  const std::byte* PanelOf(int vector) const { return panel + vector * kLanes / kPanelRows * panel_bytes; }
  int RowOf(int vector) const { return (kLanes == 1 ? panel_row : 0) + vector * kLanes % kPanelRows; }
};

template <int kRows, int kVectors>
struct Sums {
  Floats of[kRows][kVectors];

  HWY_INLINE Sums() {
    MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) of[i / kVectors][i % kVectors] = hn::Zero(kF32);
  }

  // Adds one input column, whose weights `load(vector)` gives.
  template <class Load>
  HWY_INLINE void Add(const Tile& tile, int col, const Load& load) {
    Floats weights[kVectors];
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = load(v);
    MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats x = hn::Set(kF32, reinterpret_cast<const float*>(tile.x.At(r))[col]);
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) of[r][v] = hn::MulAdd(weights[v], x, of[r][v]);
    }
  }
};

// Scaled formats sum each group on its own, then add it to the output: the registers cannot hold both.
HWY_INLINE void AddScaled(Floats sum, Floats scale, bool first_group, float* out) {
  hn::StoreU(hn::MulAdd(sum, scale, first_group ? hn::Zero(kF32) : LoadFloats(out)), kF32, out);
}

template <int kVectors>
HWY_INLINE void Prefetch(const Tile& tile, std::int64_t offset) {
  MOIETY_UNROLL for (int v = 0; v < kVectors; v += kPanelRows / kLanes) {
    __builtin_prefetch(tile.PanelOf(v) + offset + kPrefetchBytes);
  }
}

template <class T>
struct FloatWeights {
  template <int kRows, int kVectors>
  static HWY_NOINLINE void Multiply(const Tile tile) {
    Sums<kRows, kVectors> sums;
    for (int col = 0; col < tile.cols; ++col) {
      Prefetch<kVectors>(tile, col * (kPanelRows * sizeof(T)));
      sums.Add(tile, col, [&](int v) HWY_ATTR {
        return LoadFloats(reinterpret_cast<const T*>(tile.PanelOf(v)) + col * kPanelRows + tile.RowOf(v));
      });
    }
    MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
      hn::StoreU(sums.of[i / kVectors][i % kVectors], kF32, tile.out[i / kVectors] + i % kVectors * kLanes);
    }
  }
};

struct Fp8Weights {
  // Moves the sign, exponent and mantissa into an F16. That is exact for every finite code, subnormals
  // included, and gives the value over 256.
  static HWY_INLINE Floats LoadOver256(const std::byte* codes) {
    constexpr auto kHalves = kAs<std::int16_t>;
    const auto bytes = hn::LoadU(kAs<std::int8_t>, reinterpret_cast<const std::int8_t*>(codes));
    const auto bits = hn::ShiftLeft<7>(hn::PromoteTo(kHalves, bytes)) & hn::Set(kHalves, ~0x4000);
    return hn::PromoteTo(kF32, hn::BitCast(kAs<hwy::float16_t>, bits));
  }

  template <int kRows, int kVectors>
  static HWY_NOINLINE void Multiply(const Tile tile) {
    std::int64_t offset = 0;
    for (int first = 0; first < tile.cols; first += tile.group_cols) {
      const std::int64_t scales = offset;
      offset += kPanelRows * sizeof(float);
      Sums<kRows, kVectors> sums;
      const int end = std::min(first + tile.group_cols, tile.cols);
      for (int col = first; col < end; ++col, offset += kPanelRows) {
        Prefetch<kVectors>(tile, offset);
        sums.Add(tile, col,
                 [&](int v) HWY_ATTR { return LoadOver256(tile.PanelOf(v) + offset + tile.RowOf(v)); });
      }
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats scale =
            LoadFloats(reinterpret_cast<const float*>(tile.PanelOf(v) + scales) + tile.RowOf(v)) *
            hn::Set(kF32, 256);
        MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
          AddScaled(sums.of[r][v], scale, first == 0, tile.out[r] + v * kLanes);
        }
      }
    }
  }
};

HWY_INLINE const Int8Group& GroupOf(const Tile& tile, int vector, int group) {
  return reinterpret_cast<const Int8Group*>(tile.PanelOf(vector))[group];
}

// The two weights of each lane, as 32-bit integers.
template <int kWhich>
HWY_INLINE Ints LoadOfPairs(const std::int8_t* pairs) {
  const auto both = hn::LoadU(kAs<std::int16_t>, reinterpret_cast<const std::int16_t*>(pairs));
  return hn::ShiftRight<24>(hn::ShiftLeft < kWhich == 0 ? 24 : 16 > (hn::PromoteTo(kAs<std::int32_t>, both)));
}

// Int8 weights with fp32 activations, for the float32 mode.
struct WidenedInt8Weights {
  template <int kRows, int kVectors>
  static HWY_NOINLINE void Multiply(const Tile tile) {
    for (int group = 0; group * kInt8GroupCols < tile.cols; ++group) {
      Sums<kRows, kVectors> sums;
      for (int pair = 0; pair < kInt8GroupCols / 2; ++pair) {
        const int col = group * kInt8GroupCols + 2 * pair;
        const auto pairs = [&](int v) { return GroupOf(tile, v, group).pairs[pair][tile.RowOf(v)]; };
        sums.Add(tile, col, [&](int v) HWY_ATTR { return hn::ConvertTo(kF32, LoadOfPairs<0>(pairs(v))); });
        sums.Add(tile, col + 1,
                 [&](int v) HWY_ATTR { return hn::ConvertTo(kF32, LoadOfPairs<1>(pairs(v))); });
      }
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats scale = LoadFloats(GroupOf(tile, v, group).scales + tile.RowOf(v));
        MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
          AddScaled(sums.of[r][v], scale, group == 0, tile.out[r] + v * kLanes);
        }
      }
    }
  }
};

// The one primitive that Highway lacks: sum += w0 * x0 + w1 * x1 in each lane.
#if HWY_TARGET == HWY_AVX2
struct Pairs {
  __m256i both;
};
HWY_INLINE Pairs LoadPairs(const std::int8_t* pairs) {
  return {_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(pairs)))};
}
HWY_INLINE Pairs BroadcastPair(const std::int16_t* pair) {
  return {_mm256_broadcastd_epi32(_mm_loadu_si32(pair))};
}
HWY_INLINE Ints AddDot(Pairs weights, Pairs x, Ints sum) {
  // Assembly, because GCC otherwise gathers the products first and spills the sums.
  __m256i product;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
      : "+x"(sum.raw), "=&x"(product)
      : "x"(weights.both), "x"(x.both));
  return sum;
}
#else
struct Pairs {
  Ints first, second;
};
HWY_INLINE Pairs LoadPairs(const std::int8_t* pairs) {
  return {LoadOfPairs<0>(pairs), LoadOfPairs<1>(pairs)};
}
HWY_INLINE Pairs BroadcastPair(const std::int16_t* pair) {
  return {hn::Set(kAs<std::int32_t>, pair[0]), hn::Set(kAs<std::int32_t>, pair[1])};
}
HWY_INLINE Ints AddDot(Pairs weights, Pairs x, Ints sum) {
  return sum + weights.first * x.first + weights.second * x.second;
}
#endif

// Int8 weights with quantised activations. A group's sum is below 2^28, so it is exact.
struct Int8Weights {
  template <int kRows, int kVectors>
  static HWY_NOINLINE void Multiply(const Tile tile) {
    for (int group = 0; group * kInt8GroupCols < tile.cols; ++group) {
      const auto x = [&](int r) { return reinterpret_cast<const QuantizedGroup*>(tile.x.At(r)) + group; };
      Ints sums[kRows][kVectors];
      MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
        sums[i / kVectors][i % kVectors] = hn::Zero(kAs<std::int32_t>);
      }
      // Two pairs fill a cache line.
      for (int line = 0; line < kInt8GroupCols / 4; ++line) {
        Prefetch<kVectors>(tile, group * sizeof(Int8Group) + line * 64);
        MOIETY_UNROLL for (int pair = 2 * line; pair < 2 * line + 2; ++pair) {
          Pairs weights[kVectors];
          MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
            weights[v] = LoadPairs(GroupOf(tile, v, group).pairs[pair][tile.RowOf(v)]);
          }
          MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
            const Pairs inputs = BroadcastPair(x(r)->values + 2 * pair);
            MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
                AddDot(weights[v], inputs, sums[r][v]);
          }
        }
      }
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats scale = LoadFloats(GroupOf(tile, v, group).scales + tile.RowOf(v));
        MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
          AddScaled(hn::ConvertTo(kF32, sums[r][v]), scale * hn::Set(kF32, x(r)->scale), group == 0,
                    tile.out[r] + v * kLanes);
        }
      }
    }
  }
};

template <class Weights>
void MultiplyAs(StagedRows x, int rows, const Matrix& weights, int first_panel, int panels, FloatRows out) {
  const std::int64_t panel_bytes = weights.panel_bytes();
  const std::byte* start = weights.data.address() + first_panel * panel_bytes;
  const int outputs = panels * kPanelRows;
  ForEachRowTile(rows, [&](int row, auto height) HWY_ATTR {
    // Few rows take several panels at once: more sums hide the latency of each, and more streams keep the
    // memory bus full.
    constexpr int kRows = decltype(height)::value;
    constexpr int kWide = kRows == 1 ? 8 : kRows == 2 ? 4 : 2;
    const auto tile = [&](int output) {
      return Tile{x.From(row),
                  start + output / kPanelRows * panel_bytes,
                  panel_bytes,
                  output % kPanelRows,
                  weights.cols,
                  weights.group_cols,
                  {out[row] + output, out.stride}};
    };
    int output = 0;
    for (; output + kWide * kLanes <= outputs; output += kWide * kLanes) {
      Weights::template Multiply<kRows, kWide>(tile(output));
    }
    for (; output < outputs; output += 2 * kLanes) Weights::template Multiply<kRows, 2>(tile(output));
  });
}

void Multiply(StagedRows x, int rows, const Matrix& weights, int first_panel, int panels, FloatRows out) {
  const auto choose = [&] {
    switch (weights.dtype) {
      case DType::kF32:
        return MultiplyAs<FloatWeights<float>>;
      case DType::kF16:
        return MultiplyAs<FloatWeights<hwy::float16_t>>;
      case DType::kBF16:
        return MultiplyAs<FloatWeights<std::uint16_t>>;
      case DType::kF8E4M3:
        return MultiplyAs<Fp8Weights>;
      case DType::kI8:
        break;
    }
    return x.quantized ? MultiplyAs<Int8Weights> : MultiplyAs<WidenedInt8Weights>;
  };
  choose()(x, rows, weights, first_panel, panels, out);
}

GemmKernels Table() { return {Multiply}; }

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
GemmKernels GetGemmKernels(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
