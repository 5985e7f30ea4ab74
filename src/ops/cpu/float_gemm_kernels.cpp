// The GEMM kernels of float and FP8 weights: one register-tiled loop over packed panels, instantiated for
// each decoder and tile shape.

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/float_gemm_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/decode-inl.h"
#include "ops/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

constexpr int kTileRows = kLanes == 1 ? 2 : kRegisters == 32 ? 12 : kShortTileRows;

// Each step of a sum waits for the one before, so few rows need the sums of several panels to hide that
// latency.
constexpr int BestVectors(int rows) {
  return rows == 1 ? std::min(8, kStripOutputs / kLanes) : rows <= kRegisters / 8 ? 4 : 2;
}

// The GEMM micro-kernel: a register tile of kRows rows by kVectors vectors of outputs, with the decoder
// `Codes`. FP8 sums each group on its own, then scales that sum and adds it to the total.
template <class Codes, int kRows, int kWidth = BestVectors(kRows)>
class TileProduct {
 public:
  static constexpr int kVectors = kWidth;
  using Narrow = TileProduct<Codes, kRows, std::min(kVectors, NarrowestStrip(kRows) / kLanes)>;

  static HWY_NOINLINE void Run(const Panels& shared, const Tile& tile) {
    const Panels panels = shared;
    Columns<kVectors> columns(panels, tile.first_output, tile.PrefetchFor(kRows));
    const std::byte* x = tile.x;
    Floats totals[kRows * kVectors];
    MOIETY_UNROLL for (Floats& total : totals) total = hn::Zero(kF32);

    std::int64_t offset = 0;
    std::int64_t header = 0;
    for (int step = 0; step < panels.steps;) {
      if (kScaled) {
        header = offset;
        columns.AimPrefetches(header);
        columns.Prefetch();
        offset += panels.header_bytes;
      }
      Words sums[kRows][kVectors];
      Start(sums);
      const int steps = std::min(panels.steps - step, panels.group_steps);
      for (const int end = step + steps; step < end; ++step, x += kRows * kStepBytes) {
        columns.AimPrefetches(offset);
        MOIETY_KEEP_LOOP for (int line = 0; line < kStepLines; line += kUnrolledLines) {
          MOIETY_UNROLL for (int i = 0; i < kUnrolledLines; ++i, offset += kLineBytes) {
            columns.Prefetch();
            AddLine(columns, offset, x + (line + i) * kLineInputBytes, sums);
          }
        }
      }
      Finish(panels, columns, header, sums, totals);
    }
    MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
      hn::StoreU(totals[i], kF32, tile.out[i / kVectors] + i % kVectors * kLanes);
    }
  }

 private:
  static constexpr InputType kInput = Codes::kInput;
  static constexpr bool kScaled = HasScales(Codes::kEncoding);
  static constexpr int kStepBytes = StepBytes(kInput);
  static constexpr int kStepLines = kStepCols * BitsOf(Codes::kEncoding) / 32;
  static constexpr int kLineInputBytes = Codes::kParts * 4;
  // Lines in one pass of the innermost loop. A small tile would spend much of its time on that loop's
  // counting.
  static constexpr int kUnrolledLines =
      kRows * kVectors * Codes::kParts <= 16 && kInput != InputType::kF32 ? 4 : 1;

  static HWY_INLINE void Start(Words (&sums)[kRows][kVectors]) {
    // If GCC sees that all sums start as the same zero, it copies them from register to register in the loop.
    static constexpr std::uint32_t kNothing[kRows] = {};
    const std::uint32_t* nothing = kNothing;
    if constexpr (kScaled) asm volatile("" : "+r"(nothing));
    MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] =
        hn::Set(kWords, nothing[i / kVectors]);
  }

  template <int kPart = 0>
  static HWY_INLINE void AddLine(const Columns<kVectors>& columns, std::int64_t offset, const std::byte* x,
                                 Words (&sums)[kRows][kVectors]) {
    Words weights[kVectors];
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
      weights[v] = Codes::template Part<kPart>(LoadWords(columns.template At<std::uint32_t>(v, offset)));
    }
    MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
      const Words inputs = BroadcastWord(x + r * kStepBytes + 4 * kPart);
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
          AddDot<kInput>(weights[v], inputs, sums[r][v]);
    }
    if constexpr (kPart + 1 < Codes::kParts) AddLine<kPart + 1>(columns, offset, x, sums);
  }

  static HWY_INLINE void Finish(const Panels& panels, const Columns<kVectors>& columns, std::int64_t header,
                                const Words (&sums)[kRows][kVectors], Floats* totals) {
    if constexpr (!kScaled) {
      MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) totals[i] =
          FinishDot<kInput>(sums[i / kVectors][i % kVectors]);
      return;
    }
    // When sums and totals do not both fit the registers, forces the totals into memory, and not the sums.
    if constexpr (kRows * kVectors > kRegisters / 4) asm volatile("" : "+r"(totals));
    Floats scales[kVectors];
    columns.LoadScales(header, panels.scale_type, scales);
    MOIETY_UNROLL for (Floats& scale : scales) scale =
        Codes::kGain == 1 ? scale : scale * hn::Set(kF32, Codes::kGain);
    MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
        totals[r * kVectors + v] =
            hn::MulAdd(FinishDot<kInput>(sums[r][v]), scales[v], totals[r * kVectors + v]);
      }
    }
  }
};

template <class Codes>
struct TilesOf {
  template <int kRows>
  using Kernel = TileProduct<Codes, kRows>;
};

template <class Codes>
Product ProductOf(const Matrix& weights) {
  return {{.type = Codes::kInput, .steps = weights.padded_cols() / kStepCols, .tile_rows = kTileRows},
          MultiplyTiles<TilesOf<Codes>::template Kernel, kTileRows, Panels>};
}

Product Choose(const Matrix& weights, [[maybe_unused]] InputRounding rounding, [[maybe_unused]] Isa isa) {
  const Encoding encoding = weights.encoding;
#if HWY_TARGET == HWY_AVX3
  if (rounding != InputRounding::kNone && isa >= Isa::kAvx512Bf16) {
    if (encoding == Encoding::kBF16) return ProductOf<BF16ToBF16>(weights);
    if (encoding == Encoding::kFp8) return ProductOf<Fp8ToBF16>(weights);
  }
#endif
  if (encoding == Encoding::kF32) return ProductOf<F32ToFloat>(weights);
  if (encoding == Encoding::kF16) return ProductOf<F16ToFloat>(weights);
  return encoding == Encoding::kBF16 ? ProductOf<BF16ToFloat>(weights) : ProductOf<Fp8ToFloat>(weights);
}

GemmKernels Table() { return {Choose}; }

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
GemmKernels GetFloatGemmKernels(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
