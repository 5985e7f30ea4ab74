#include <utility>

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/gemm_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

// How far ahead of its use a panel is fetched. The hardware prefetcher stops at page boundaries and starts
// slowly, which shows on panels of a few pages.
constexpr int kPrefetchBytes = 2048;

// What a register tile works on: a few staged rows, and some vectors of neighbouring outputs.
struct Tile {
  const std::byte* x;
  const InputForm& form;
  const Matrix& weights;
  int first_output;
  FloatRows out;
};

// Where the weights of each vector of a tile lie.
template <int kVectors>
class Columns {
 public:
  HWY_INLINE explicit Columns(const Tile& tile)
      : first_row_(kVectors * kLanes < kPanelRows ? tile.first_output % kPanelRows : 0) {
    // Past the matrix's end, the last panel is computed again.
    for (int i = 0; i < kPanels; ++i) {
      const int panel = std::min(tile.first_output / kPanelRows + i, tile.weights.panels() - 1);
      panels_[i] = tile.weights.data.address() + panel * tile.weights.panel_bytes();
    }
  }

  // The vector's first element of a line, or of a header's array.
  template <class T>
  HWY_INLINE const T* At(int vector, std::int64_t offset) const {
    return reinterpret_cast<const T*>(panels_[vector * kLanes / kPanelRows] + offset) + first_row_ +
           vector * kLanes % kPanelRows;
  }

  HWY_INLINE void Prefetch(std::int64_t offset) const {
    MOIETY_UNROLL for (const std::byte* panel : panels_)
        __builtin_prefetch(panel + offset + kPrefetchBytes, 0, /*into L2*/ 2);
  }

  HWY_INLINE Floats Scales(int vector, std::int64_t header, DType type) const {
    if (HWY_LIKELY(type == DType::kBF16)) return LoadFloats(At<std::uint16_t>(vector, header));
    return type == DType::kF32 ? LoadFloats(At<float>(vector, header))
                               : LoadFloats(At<hwy::float16_t>(vector, header));
  }

  HWY_INLINE Words Zeros(int vector, std::int64_t offset) const {
    return hn::PromoteTo(kWords, hn::LoadU(kAs<std::uint8_t>, At<std::uint8_t>(vector, offset)));
  }

 private:
  static constexpr int kPanels = CeilDiv(kVectors * kLanes, kPanelRows);

  const std::byte* panels_[kPanels];
  int first_row_;
};

template <class Codes, int kRows, int kVectors>
class TileProduct {
 public:
  static HWY_NOINLINE void Run(const Tile& tile) {
    const Columns<kVectors> columns(tile);
    const MatrixLayout layout = tile.weights;
    const FloatRows out = tile.out;
    const int steps = tile.form.steps;
    const int run_steps = kScaled ? tile.form.group_steps : steps;
    const std::byte* x = tile.x;
    for (int r = 0; r < kRows && (kScaled || steps == 0); ++r) std::fill_n(out[r], kVectors * kLanes, 0.0F);

    std::int64_t offset = 0;
    std::int64_t header = 0;
    for (int step = 0; step < steps;) {
      if (kScaled && (step * kStepCols & (layout.group_cols - 1)) == 0) {
        header = offset;
        offset += layout.header_bytes();
      }
      const std::byte* first_step = x;
      Words zeros[kVectors];
      Words sums[kRows][kVectors];
      Start(columns, layout, header, first_step, zeros, sums);
      for (const int end = std::min(steps, step + run_steps); step < end; ++step, x += kRows * kStepBytes) {
        MOIETY_KEEP_LOOP for (int line = 0; line < kStepLines; ++line, offset += kLineBytes) {
          columns.Prefetch(offset);
          AddLine(columns, offset, x + line * Codes::kParts * 4, zeros, sums);
        }
      }
      Finish(columns, layout, header, first_step, sums, out);
    }
  }

 private:
  static constexpr InputType kInput = Codes::kInput;
  static constexpr bool kScaled = HasScales(Codes::kEncoding);
  static constexpr bool kMayHaveZeros =
      Codes::kEncoding == Encoding::kInt8 || Codes::kEncoding == Encoding::kInt4;
  static constexpr int kStepBytes = StepBytes(kInput);
  static constexpr int kStepLines = kStepCols * BitsOf(Codes::kEncoding) / 32;

  static HWY_INLINE const StepHeader& HeaderOf(const std::byte* step, int row) {
    return reinterpret_cast<const StepHeader*>(step + (row + 1) * kStepBytes)[-1];
  }

  static HWY_INLINE void Start(const Columns<kVectors>& columns, const MatrixLayout& layout,
                               std::int64_t header, const std::byte* step, Words (&zeros)[kVectors],
                               Words (&sums)[kRows][kVectors]) {
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
      zeros[v] = hn::Set(kWords, kMayHaveZeros ? MiddleCode(Codes::kEncoding) : 0);
      MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
        sums[r][v] = IsInteger(kInput) ? hn::Set(kWords, HeaderOf(step, r).offset) : hn::Zero(kWords);
      }
    }
    if (!kMayHaveZeros || HWY_LIKELY(!layout.has_zeros)) return;
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Words shift = zeros[v] - hn::Set(kWords, Codes::kZero);
      zeros[v] = columns.Zeros(v, header + layout.scale_bytes());
      MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
        if constexpr (IsInteger(kInput)) sums[r][v] = TimesZeros<kInput>(sums[r][v], zeros[v] - shift);
      }
    }
  }

  template <int kPart = 0>
  static HWY_INLINE void AddLine(const Columns<kVectors>& columns, std::int64_t offset, const std::byte* x,
                                 const Words (&zeros)[kVectors], Words (&sums)[kRows][kVectors]) {
    Words weights[kVectors];
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
      weights[v] =
          Codes::template Part<kPart>(LoadWords(columns.template At<std::uint32_t>(v, offset)), zeros[v]);
    }
    MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
      const Words inputs = BroadcastWord(x + r * kStepBytes + 4 * kPart);
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
          AddDot<kInput>(weights[v], inputs, sums[r][v]);
    }
    if constexpr (kPart + 1 < Codes::kParts) AddLine<kPart + 1>(columns, offset, x, zeros, sums);
  }

  // Scaled encodings sum each group on its own, then add it to the output: the registers cannot hold both.
  static HWY_INLINE void Finish(const Columns<kVectors>& columns, const MatrixLayout& layout,
                                std::int64_t header, const std::byte* step,
                                const Words (&sums)[kRows][kVectors], FloatRows out) {
    Floats scales[kVectors];
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
      scales[v] = kScaled ? columns.Scales(v, header, layout.scale_type) : hn::Zero(kF32);
      if constexpr (Codes::kGain != 1) scales[v] *= hn::Set(kF32, Codes::kGain);
    }
    float* row = out.data;
    MOIETY_UNROLL for (int r = 0; r < kRows; ++r, row += out.stride) {
      const Floats input_scale = hn::Set(kF32, IsInteger(kInput) ? HeaderOf(step, r).scale : 1.0F);
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats result = FinishDot<kInput>(sums[r][v]);
        const Floats scale = IsInteger(kInput) ? scales[v] * input_scale : scales[v];
        if constexpr (kScaled) result = hn::MulAdd(result, scale, LoadFloats(row + v * kLanes));
        hn::StoreU(result, kF32, row + v * kLanes);
      }
    }
  }
};

// Few rows take several panels at once: more sums hide the latency of each, and more streams keep the memory
// bus full.
constexpr int TileVectors(int rows) {
  return rows == 1 ? std::min(8, kStripOutputs / kLanes) : rows <= kRegisters / 8 ? 4 : 2;
}

template <class Codes, int kRows = 1>
void MultiplyRows(int rows, Tile tile, int outputs) {
  if (rows == kRows) {
    constexpr int kVectors = TileVectors(kRows);
    for (const int end = tile.first_output + outputs; tile.first_output < end;) {
      TileProduct<Codes, kRows, kVectors>::Run(tile);
      tile.first_output += kVectors * kLanes;
      tile.out.data += kVectors * kLanes;
    }
  } else if constexpr (kRows < Codes::kTileRows) {
    MultiplyRows<Codes, (kRows < kShortTileRows ? kRows + 1 : Codes::kTileRows)>(rows, tile, outputs);
  }
}

template <class Codes>
void Multiply(const StagedRows& x, const Matrix& weights, Range outputs, FloatRows out) {
  x.ForEachTile([&](Range rows) HWY_ATTR {
    MultiplyRows<Codes>(rows.count,
                        {x.TileData(rows), x.form, weights, outputs.first, {out[rows.first], out.stride}},
                        outputs.count);
  });
}

template <class Codes>
Product ProductOf(const Matrix& weights) {
  const bool halves = Codes::kInput == InputType::kInt8InHalves;  // They hold one step's sum at most.
  return {{.type = Codes::kInput,
           .steps = weights.padded_cols() / kStepCols,
           .group_steps = HasScales(Codes::kEncoding) && !halves ? weights.group_cols / kStepCols : 1,
           .zero = weights.has_zeros ? 1 : Codes::kZero,
           .tile_rows = Codes::kTileRows},
          Multiply<Codes>};
}

Product Choose(const Matrix& weights, [[maybe_unused]] InputRounding rounding, [[maybe_unused]] Isa isa) {
  const Encoding encoding = weights.encoding;
#if HWY_TARGET == HWY_AVX3
  if (rounding != InputRounding::kNone && isa == Isa::kAvx512Bf16) {
    if (encoding == Encoding::kBF16) return ProductOf<BF16ToBF16>(weights);
    if (encoding == Encoding::kFp8) return ProductOf<Fp8ToBF16>(weights);
  }
#endif
#if HWY_TARGET != HWY_SCALAR
  if (rounding != InputRounding::kNone) {
    if (encoding == Encoding::kInt8) {
      return rounding == InputRounding::kFine ? ProductOf<Int8ToInt16>(weights)
                                              : ProductOf<Int8ToFastest>(weights);
    }
    if (encoding == Encoding::kInt4) return ProductOf<Int4ToInt8>(weights);
    if (encoding == Encoding::kFp4) return ProductOf<Fp4ToInt8>(weights);
  }
#endif
  switch (encoding) {
    case Encoding::kF32:
      return ProductOf<F32ToFloat>(weights);
    case Encoding::kF16:
      return ProductOf<F16ToFloat>(weights);
    case Encoding::kBF16:
      return ProductOf<BF16ToFloat>(weights);
    case Encoding::kFp8:
      return ProductOf<Fp8ToFloat>(weights);
    case Encoding::kInt8:
      return ProductOf<CodesToFloat<Encoding::kInt8>>(weights);
    case Encoding::kInt4:
      return ProductOf<CodesToFloat<Encoding::kInt4>>(weights);
    case Encoding::kFp4:
      break;
  }
  return ProductOf<CodesToFloat<Encoding::kFp4>>(weights);
}

GemmKernels Table() { return {Choose}; }

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
GemmKernels GetGemmKernels(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
