// The GEMM kernels of float and FP8 weights: one register-tiled loop over packed panels, instantiated for
// each decoder and tile shape.

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/float_gemm_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

// A packed matrix, with the sizes that the inner loops need computed in advance.
struct Panels {
  Panels(const Matrix& weights, const InputForm& form)
      : data(weights.data.address()),
        bytes(weights.panel_bytes()),
        count(weights.panels()),
        steps(form.steps),
        run_steps(HasScales(weights.encoding) ? weights.group_cols / kStepCols : form.steps),
        header_bytes(weights.header_bytes()),
        scale_type(weights.scale_type) {}

  const std::byte* data;
  std::int64_t bytes;
  int count;
  int steps;
  int run_steps;  // The number of steps that are summed before a scale is applied.
  int header_bytes;
  DType scale_type;
};

// The operands of a register tile: a few staged rows, and some vectors of neighbouring outputs.
struct Tile {
  const std::byte* x;
  int first_output;
  FloatRows out;
};

// The addresses of the weights for each vector of a tile's outputs.
template <int kVectors>
class Columns {
 public:
  static constexpr int kPanels = CeilDiv(kVectors * kLanes, kPanelRows);

  HWY_INLINE Columns(const Panels& panels, int first_output)
      : first_row_(kVectors * kLanes < kPanelRows ? first_output % kPanelRows : 0) {
    // Past the matrix's end, the last panel is computed again.
    for (int i = 0; i < kPanels; ++i) {
      panels_[i] = panels.data + std::min(first_output / kPanelRows + i, panels.count - 1) * panels.bytes;
    }
  }

  // Returns the vector's first element within the line, or the header's array, at `offset`.
  template <class T>
  HWY_INLINE const T* At(int vector, std::int64_t offset) const {
    return reinterpret_cast<const T*>(panels_[vector * kLanes / kPanelRows] + offset) + first_row_ +
           vector * kLanes % kPanelRows;
  }

  HWY_INLINE void Prefetch(std::int64_t offset) const {
    MOIETY_UNROLL for (const std::byte* panel : panels_) __builtin_prefetch(panel + offset, 0, /*into L2*/ 2);
  }

  HWY_INLINE void LoadScales(std::int64_t header, DType type, Floats (&scales)[kVectors]) const {
    WithScaleType(type, [&]<class T>(T) HWY_ATTR {
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) scales[v] = LoadFloats(At<T>(v, header));
    });
  }

 private:
  const std::byte* panels_[kPanels];
  int first_row_;
};

// The GEMM micro-kernel: a register tile of kRows rows by kVectors vectors of outputs, with the decoder
// `Codes`. FP8 sums each run of steps on its own, then scales that sum and adds it to the total.
template <class Codes, int kRows, int kVectors>
class TileProduct {
 public:
  static HWY_NOINLINE void Run(const Panels& shared, const Tile& tile) {
    const Panels panels = shared;
    const Columns<kVectors> columns(panels, tile.first_output);
    const std::byte* x = tile.x;
    Floats totals[kRows * kVectors];
    MOIETY_UNROLL for (Floats& total : totals) total = hn::Zero(kF32);

    constexpr int kAhead = kPrefetchBytes / Columns<kVectors>::kPanels;
    const std::int64_t turn = panels.bytes - kAhead;
    const std::int64_t skip = (columns.kPanels - 1) * panels.bytes;
    std::int64_t offset = 0;
    std::int64_t header = 0;
    for (int step = 0; step < panels.steps;) {
      if (kScaled) {
        header = offset;
        offset += panels.header_bytes;
      }
      Words sums[kRows][kVectors];
      Start(sums);
      const int steps = std::min(panels.steps - step, panels.run_steps);
      // Near the end of a panel, prefetching moves on to the corresponding panel of the next tile.
      const auto ahead = [&] { return offset + kAhead + (offset < turn ? 0 : skip); };
      if constexpr (kScaled) columns.Prefetch(ahead() - kLineBytes);  // Makes up for the bytes of the header.
      for (const int end = step + steps; step < end; ++step, x += kRows * kStepBytes) {
        const std::int64_t distance = ahead() - offset;
        MOIETY_KEEP_LOOP for (int line = 0; line < kStepLines; line += kUnrolledLines) {
          MOIETY_UNROLL for (int i = 0; i < kUnrolledLines; ++i, offset += kLineBytes) {
            columns.Prefetch(offset + distance);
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

// Returns the width of a tile, in vectors. Each step of a sum waits for the one before, so few rows need the
// sums of several panels to hide that latency.
constexpr int TileVectors(int rows) {
  return rows == 1 ? std::min(8, kStripOutputs / kLanes) : rows <= kRegisters / 8 ? 4 : 2;
}

template <class Codes>
void Multiply(const StagedRows& x, const Matrix& weights, Range outputs, FloatRows out) {
  const Panels panels(weights, x.form);
  for (int done = 0; done < outputs.count; done += kStripOutputs) {
    const int end = std::min(done + kStripOutputs, outputs.count);
    x.ForEachTile([&](Range rows) HWY_ATTR {
      WithTileRows<kTileRows>(rows.count, [&]<int kRows>() HWY_ATTR {
        constexpr int kVectors = TileVectors(kRows);
        for (int output = done; output < end; output += kVectors * kLanes) {
          TileProduct<Codes, kRows, kVectors>::Run(
              panels, {x.TileData(rows), outputs.first + output, {out[rows.first] + output, out.stride}});
        }
      });
    });
  }
}

template <class Codes>
Product ProductOf(const Matrix& weights) {
  return {{.type = Codes::kInput, .steps = weights.padded_cols() / kStepCols, .tile_rows = kTileRows},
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
