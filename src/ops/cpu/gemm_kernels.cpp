// The GEMM kernels: one register-tiled loop over packed panels, instantiated for each decoder and tile shape.

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/gemm_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

// The prefetch distance, summed over a tile's panels. The hardware prefetcher stops at page boundaries and
// starts slowly, which shows on panels of a few pages.
constexpr int kPrefetchBytes = 8192;

// A packed matrix, with the sizes that the inner loops need computed in advance.
struct Panels {
  Panels(const Matrix& weights, const InputForm& form)
      : data(weights.data.address()),
        bytes(weights.panel_bytes()),
        count(weights.panels()),
        steps(form.steps),
        run_steps(HasScales(weights.encoding) ? form.group_steps : form.steps),
        group_mask(weights.group_cols / kStepCols - 1),
        scale_bytes(weights.scale_bytes()),
        header_bytes(weights.header_bytes()),
        scale_type(weights.scale_type),
        has_zeros(weights.has_zeros) {}

  const std::byte* data;
  std::int64_t bytes;
  int count;
  int steps;
  int run_steps;  // The number of steps that are summed before a scale is applied.
  int group_mask;
  int scale_bytes;
  int header_bytes;
  DType scale_type;
  bool has_zeros;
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
    const auto load = [&]<class T>(T) HWY_ATTR {
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) scales[v] = LoadFloats(At<T>(v, header));
    };
    if (HWY_LIKELY(type == DType::kBF16)) return load(std::uint16_t{});
    type == DType::kF32 ? load(float{}) : load(hwy::float16_t{});
  }

  HWY_INLINE Words Zeros(int vector, std::int64_t offset) const {
    return hn::PromoteTo(kWords, hn::LoadU(kAs<std::uint8_t>, At<std::uint8_t>(vector, offset)));
  }

 private:
  const std::byte* panels_[kPanels];
  int first_row_;
};

// The GEMM micro-kernel: a register tile of kRows rows by kVectors vectors of outputs, with the decoder
// `Codes`. Scaled encodings sum each run of steps on its own, then scale that sum and add it to the total.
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
      if (kScaled && (!kSplitsGroups || (step & panels.group_mask) == 0)) {
        header = offset;
        offset += panels.header_bytes;
      }
      Words zeros[kVectors];
      Words sums[kRows][kVectors];
      Start(panels, columns, header, x, zeros, sums);
      const std::byte* first_step = x;
      const int steps = std::min(panels.steps - step, panels.run_steps);
      // Near the end of a panel, prefetching moves on to the corresponding panel of the next tile.
      const auto ahead = [&] { return offset + kAhead + (offset < turn ? 0 : skip); };
      if constexpr (kScaled) columns.Prefetch(ahead() - kLineBytes);  // Makes up for the bytes of the header.
      for (const int end = step + steps; step < end; ++step, x += kRows * kStepBytes) {
        const std::int64_t distance = ahead() - offset;
        MOIETY_KEEP_LOOP for (int line = 0; line < kStepLines; line += kUnrolledLines) {
          MOIETY_UNROLL for (int i = 0; i < kUnrolledLines; ++i, offset += kLineBytes) {
            columns.Prefetch(offset + distance);
            AddLine(columns, offset, x + (line + i) * kLineInputBytes, zeros, sums);
          }
        }
      }
      Finish(panels, columns, header, first_step, sums, totals);
    }
    MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
      hn::StoreU(totals[i], kF32, tile.out[i / kVectors] + i % kVectors * kLanes);
    }
  }

 private:
  static constexpr InputType kInput = Codes::kInput;
  static constexpr bool kScaled = HasScales(Codes::kEncoding);
  static constexpr bool kSplitsGroups = kInput == InputType::kInt8InHalves;
  static constexpr bool kMayHaveZeros =
      Codes::kEncoding == Encoding::kInt8 || Codes::kEncoding == Encoding::kInt4;
  static constexpr int kStepBytes = StepBytes(kInput);
  static constexpr int kStepLines = kStepCols * BitsOf(Codes::kEncoding) / 32;
  static constexpr int kLineInputBytes = Codes::kParts * 4;
  // Lines in one pass of the innermost loop. A small tile would spend much of its time on that loop's
  // counting.
  static constexpr int kUnrolledLines =
      kRows * kVectors * Codes::kParts <= 16 && kInput != InputType::kF32 ? 4 : 1;

  static HWY_INLINE const StepHeader& HeaderOf(const std::byte* step, int row) {
    return reinterpret_cast<const StepHeader*>(step + (row + 1) * kStepBytes)[-1];
  }

  static HWY_INLINE void Start(const Panels& panels, const Columns<kVectors>& columns, std::int64_t header,
                               const std::byte* step, Words (&zeros)[kVectors],
                               Words (&sums)[kRows][kVectors]) {
    // If GCC sees that all sums start as the same zero, it copies them from register to register in the loop.
    static constexpr std::uint32_t kNothing[kRows] = {};
    const std::uint32_t* nothing = kNothing;
    if constexpr (kScaled && !IsInteger(kInput)) asm volatile("" : "+r"(nothing));
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
      zeros[v] = hn::Set(kWords, kMayHaveZeros ? MiddleCode(Codes::kEncoding) : 0);
      MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
        sums[r][v] = hn::Set(kWords, IsInteger(kInput) ? HeaderOf(step, r).offset : nothing[r]);
      }
    }
    if (!kMayHaveZeros || HWY_LIKELY(!panels.has_zeros)) return;
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Words shift = zeros[v] - hn::Set(kWords, Codes::kZero);
      zeros[v] = columns.Zeros(v, header + panels.scale_bytes);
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

  static HWY_INLINE void Finish(const Panels& panels, const Columns<kVectors>& columns, std::int64_t header,
                                const std::byte* step, const Words (&sums)[kRows][kVectors], Floats* totals) {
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
      const Floats input_scale = hn::Set(kF32, IsInteger(kInput) ? HeaderOf(step, r).scale : 1.0F);
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats scale = IsInteger(kInput) ? scales[v] * input_scale : scales[v];
        totals[r * kVectors + v] = hn::MulAdd(FinishDot<kInput>(sums[r][v]), scale, totals[r * kVectors + v]);
      }
    }
  }
};

// Returns the width of a tile, in vectors. With few rows the GEMM is memory-bound, and memory is fastest read
// as one stream: a panel at a time. But each step of a float sum waits for the one before, so floats need the
// sums of several panels to hide that latency.
constexpr int TileVectors(InputType input, int rows) {
  if (IsInteger(input) && rows <= 4) return kPanelRows / kLanes;
  return rows == 1 ? std::min(8, kStripOutputs / kLanes) : rows <= kRegisters / 8 ? 4 : 2;
}

template <class Codes, int kRows = 1>
void MultiplyRows(int rows, const Panels& panels, Tile tile, int outputs) {
  if (rows == kRows) {
    constexpr int kVectors = TileVectors(Codes::kInput, kRows);
    for (const int end = tile.first_output + outputs; tile.first_output < end;) {
      TileProduct<Codes, kRows, kVectors>::Run(panels, tile);
      tile.first_output += kVectors * kLanes;
      tile.out.data += kVectors * kLanes;
    }
  } else if constexpr (kRows < Codes::kTileRows) {
    MultiplyRows<Codes, (kRows < kShortTileRows ? kRows + 1 : Codes::kTileRows)>(rows, panels, tile, outputs);
  }
}

template <class Codes>
void Multiply(const StagedRows& x, const Matrix& weights, Range outputs, FloatRows out) {
  const Panels panels(weights, x.form);
  for (int done = 0; done < outputs.count; done += kStripOutputs) {
    x.ForEachTile([&](Range rows) HWY_ATTR {
      MultiplyRows<Codes>(rows.count, panels,
                          {x.TileData(rows), outputs.first + done, {out[rows.first] + done, out.stride}},
                          std::min(kStripOutputs, outputs.count - done));
    });
  }
}

template <class Codes>
Product ProductOf(const Matrix& weights) {
  int group_steps = HasScales(Codes::kEncoding) ? weights.group_cols / kStepCols : 1;
  // A 16-bit half of a word can hold the sum of one step, or of two if no weight's magnitude exceeds 8.
  if (Codes::kInput == InputType::kInt8InHalves)
    group_steps = std::min(group_steps, Codes::kEncoding == Encoding::kInt4 && !weights.has_zeros ? 2 : 1);
  return {{.type = Codes::kInput,
           .steps = weights.padded_cols() / kStepCols,
           .group_steps = group_steps,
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
