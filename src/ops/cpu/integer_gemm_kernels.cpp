// The GEMM kernels of integer weights. One or two rows unpack the codes in registers, as they stream from
// memory. More rows share one unpacking, through a buffer in L1, so their tiles are the same for every
// encoding. Both ways do the same arithmetic, and give the same bits.

#include "base/error.h"
#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/integer_gemm_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/code_reader-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

constexpr int kStreamedRows = 2;
constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr int kTileVectors = 2;  // Of a tile that reads unpacked weights.

constexpr int StepWords(InputType input) { return kStepCols * ValueBytes(input) / 4; }

// One step of a tile's weights, unpacked. For fp32 inputs the operands are the weights' values.
template <InputType kInput>
struct UnpackedStep {
  // The steps that are unpacked at a time: whole groups, and about half of L1.
  static constexpr int kAtOnce = ValueBytes(kInput) == 1 ? 16 : 8;

  Words operands[StepWords(kInput)][kTileVectors];
  RunScales<kTileVectors> runs[2];
};

// The weights that will be unpacked next. Each step of each tile prefetches its share of them, so that the
// memory works for as long as the multipliers do.
struct Upcoming {
  const std::byte* next;
  int bytes_per_step;
};

// A cursor over unpacked steps, which the tile uses as it does a CodeReader.
template <InputType kType>
struct UnpackedReader {
  static constexpr InputType kInput = kType;
  static constexpr int kVectors = kTileVectors;

  template <bool>
  HWY_INLINE void BeginRun() const {}
  HWY_INLINE void PrefetchStep() {
    for (int byte = 0; byte < upcoming.bytes_per_step; byte += kLineBytes)
      __builtin_prefetch(upcoming.next + byte, 0, /*into L2*/ 2);
    upcoming.next += upcoming.bytes_per_step;
  }
  HWY_INLINE void NextStep() { ++step; }
  HWY_INLINE Words Operand(int word, int vector) const { return step->operands[word][vector]; }
  HWY_INLINE const RunScales<kVectors>& Scales(int half) const { return step->runs[half]; }
  HWY_INLINE bool has_mins() const { return with_mins; }

  const UnpackedStep<kInput>* step;
  Upcoming upcoming;
  bool with_mins;
};

// The operands of a register tile, besides its weights.
struct Tile {
  const std::byte* x;
  int steps;
  int run_steps;
  FloatRows out;
  bool resumes = false;  // `out` has the totals of earlier steps.
};

// The GEMM micro-kernel: a register tile of kRows rows. It sums each run in integers, then scales that sum
// and adds it to the total.
template <class Reader, bool kShortRuns, int kRows>
class TileProduct {
 public:
  static HWY_INLINE void Run(Reader weights, const Tile& tile) {
    Floats totals[kRows * kVectors];
    MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
      totals[i] = tile.resumes ? LoadFloats(tile.out[i / kVectors] + i % kVectors * kLanes) : hn::Zero(kF32);
    }
    const std::byte* x = tile.x;
    const std::byte* const end = x + tile.steps * kTileStepBytes;
    const std::int64_t run_bytes = IsInteger(kInput) ? tile.run_steps * kTileStepBytes : end - x;
    while (x < end) {
      weights.template BeginRun</*kPrefetches=*/true>();
      Words sums[kRows][kVectors];
      if constexpr (kShortRuns) {
        weights.PrefetchStep();
        MOIETY_UNROLL for (int half = 0; half < 2; ++half) {
          Start(x, half, totals, sums);
          Add(weights, x, {half * kWordsPerStep / 2, kWordsPerStep / 2}, sums);
          Finish(weights, x, half, sums, totals);
        }
        weights.NextStep();
        x += kTileStepBytes;
      } else {
        const Reader first_weights = weights;
        const std::byte* const first_x = x;
        const std::byte* const run_end = x + std::min(run_bytes, end - x);
        Start(x, 0, totals, sums);
        do {
          weights.PrefetchStep();
          Add(weights, x, {0, kWordsPerStep}, sums);
          weights.NextStep();
          x += kTileStepBytes;
        } while (x < run_end);
        Finish(first_weights, first_x, 0, sums, totals);
      }
    }
    MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
      hn::StoreU(totals[i], kF32, tile.out[i / kVectors] + i % kVectors * kLanes);
    }
  }

 private:
  static constexpr InputType kInput = Reader::kInput;
  static constexpr int kVectors = Reader::kVectors;
  static constexpr int kWordsPerStep = StepWords(kInput);
  static constexpr int kStepBytes = StepBytes(kInput);
  static constexpr std::int64_t kTileStepBytes = kRows * kStepBytes;
  // The words in one pass of the innermost loop. A CodeReader's shifts are constants only if that is all.
  static constexpr int kUnrolledWords = std::is_same_v<Reader, UnpackedReader<kInput>> ? 4
                                        : kShortRuns                                   ? kWordsPerStep / 2
                                                                                       : kWordsPerStep;

  static HWY_INLINE const StepHeader& HeaderOf(const std::byte* step, int row) {
    return reinterpret_cast<const StepHeader*>(step + (row + 1) * kStepBytes)[-1];
  }

  static HWY_INLINE void Start(const std::byte* x, int half, const Floats* totals,
                               Words (&sums)[kRows][kVectors]) {
    MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
      const int r = i / kVectors;
      sums[r][i % kVectors] =
          IsInteger(kInput) ? hn::Set(kWords, HeaderOf(x, r).runs[half].offset) : AsWords(totals[i]);
    }
  }

  static HWY_INLINE void Add(const Reader& weights, const std::byte* x, Range words,
                             Words (&sums)[kRows][kVectors]) {
    const int end = words.end();
    MOIETY_KEEP_LOOP for (int first = words.first; first < end; first += kUnrolledWords) {
      MOIETY_UNROLL for (int i = 0; i < kUnrolledWords; ++i) {
        Words operands[kVectors];
        MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) operands[v] = weights.Operand(first + i, v);
        MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
          const Words inputs = BroadcastWord(x + r * kStepBytes + std::int64_t{4} * (first + i));
          MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
              AddDot<kInput>(operands[v], inputs, sums[r][v]);
        }
      }
    }
  }

  static HWY_INLINE void Finish(const Reader& weights, const std::byte* x, int half,
                                const Words (&sums)[kRows][kVectors], Floats* totals) {
    if constexpr (!IsInteger(kInput)) {
      MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) totals[i] =
          AsFloats(sums[i / kVectors][i % kVectors]);
    } else {
      // When sums and totals do not both fit the registers, forces the totals into memory, and not the sums.
      if constexpr (kRows * kVectors > kRegisters / 4) asm volatile("" : "+r"(totals));
      const auto& run = weights.Scales(half);
      weights.has_mins() ? AddRun<true>(run, x, half, sums, totals)
                         : AddRun<false>(run, x, half, sums, totals);
    }
  }

  template <bool kHasMins>
  static HWY_INLINE void AddRun(const RunScales<kVectors>& run, const std::byte* x, int half,
                                const Words (&sums)[kRows][kVectors], Floats* totals) {
    MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
      const StepHeader& inputs = HeaderOf(x, r);
      const Floats input_scale = hn::Set(kF32, inputs.scale);
      const Floats input_sum = hn::Set(kF32, inputs.runs[half].sum);
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats total = totals[r * kVectors + v];
        if constexpr (kHasMins) total = hn::MulAdd(run.mins[v], input_sum, total);
        totals[r * kVectors + v] =
            hn::MulAdd(FinishDot<kInput>(sums[r][v]), run.scales[v] * input_scale, total);
      }
    }
  }
};

template <class Reader, bool kShortRuns, int kRows>
HWY_NOINLINE void MultiplyStreamed(const CodedPanels& shared, const StagedRows& x, Range outputs,
                                   FloatRows out) {
  const CodedPanels panels = shared;  // A copy, which the compiler knows that no store changes.
  for (int done = 0; done < outputs.count; done += kPanelRows) {
    TileProduct<Reader, kShortRuns, kRows>::Run(
        {panels, outputs.first + done, 0},
        {x.data, x.form.steps, panels.run_steps, {out.data + done, out.stride}});
  }
}

// Writes the weights themselves as a step's operands. They are exact, unless scale * code needs over 24 bits.
template <class Reader>
HWY_INLINE void Dequantize(const Reader& reader, int zero, int first_vector,
                           UnpackedStep<InputType::kF32>& step) {
  MOIETY_UNROLL for (int part = 0; part < kStepParts; ++part) {
    MOIETY_UNROLL for (int v = 0; v < Reader::kVectors; ++v) step.operands[4 * part][first_vector + v] =
        reader.Bytes(part, v);
  }
  MOIETY_KEEP_LOOP for (int part = 0; part < kStepParts; ++part) {
    const RunScales<kTileVectors>& run = step.runs[2 * part / kStepParts];
    MOIETY_KEEP_LOOP for (int v = first_vector; v < first_vector + Reader::kVectors; ++v) {
      const Words bytes = step.operands[4 * part][v];
      const Floats min = reader.has_mins() ? run.mins[v] : hn::Zero(kF32);
      MOIETY_UNROLL for (int col = 0; col < 4; ++col) {
        const Words level = Masked(hn::ShiftRightSame(bytes, 8 * col), 0xFF) - hn::Set(kWords, zero);
        step.operands[4 * part + col][v] = AsWords(hn::MulAdd(ToFloats(level), run.scales[v], min));
      }
    }
  }
}

template <int kBits, bool kHasTable, InputType kInput>
HWY_NOINLINE void Unpack(const CodedPanels& shared, int first_output, Range steps, int runs_per_step,
                         UnpackedStep<kInput>* unpacked) {
  using Reader = CodeReader<kBits, kHasTable, kInput, std::min(kTileVectors, kPanelVectors)>;
  const CodedPanels panels = shared;
  MOIETY_KEEP_LOOP for (int first = 0; first < kTileVectors; first += Reader::kVectors) {
    Reader reader(panels, first_output + first * kLanes, steps.first);
    for (UnpackedStep<kInput>& step : std::span(unpacked, steps.count)) {
      reader.template BeginRun</*kPrefetches=*/false>();
      for (int half = 0; half < runs_per_step; ++half) {
        const auto run = reader.Scales(half);
        MOIETY_UNROLL for (int v = 0; v < Reader::kVectors; ++v) {
          step.runs[half].scales[first + v] = run.scales[v];
          if (reader.has_mins()) step.runs[half].mins[first + v] = run.mins[v];
        }
      }
      if constexpr (IsInteger(kInput)) {
        MOIETY_UNROLL for (int word = 0; word < StepWords(kInput); ++word) {
          MOIETY_UNROLL for (int v = 0; v < Reader::kVectors; ++v) step.operands[word][first + v] =
              reader.Operand(word, v);
        }
      } else {
        Dequantize(reader, panels.zero, first, step);
      }
      reader.NextStep();
    }
  }
}

template <InputType kInput, bool kShortRuns, int kRows>
HWY_NOINLINE void MultiplyUnpackedTile(const UnpackedReader<kInput>& weights, const Tile& tile) {
  TileProduct<UnpackedReader<kInput>, kShortRuns, kRows>::Run(weights, tile);
}

// fp32 inputs are for the float32 mode and the portable path, so their tiles are short, which saves compile
// time.
constexpr int TileRows(InputType input) { return IsInteger(input) ? kTileRows : std::min(kTileRows, 4); }

template <InputType kInput, bool kShortRuns>
HWY_NOINLINE void MultiplyUnpacked(const CodedPanels& panels, decltype(&Unpack<8, false, kInput>) unpack,
                                   const StagedRows& x, Range outputs, FloatRows out) {
  using Step = UnpackedStep<kInput>;
  constexpr int kOutputs = kTileVectors * kLanes;
  Step unpacked[Step::kAtOnce];
  const std::int64_t tile_bytes = panels.panel_bytes * kOutputs / kPanelRows;
  Upcoming upcoming{nullptr, static_cast<int>(CeilDiv(tile_bytes, std::max(1, x.form.steps * x.tiles())))};
  for (int done = 0; done < outputs.count; done += kOutputs) {
    const int first_output = outputs.first + done;
    upcoming.next = panels.data + (first_output + std::max(kOutputs, kPanelRows)) / kOutputs * tile_bytes;
    int first = 0;
    do {
      const int steps = std::min(Step::kAtOnce, x.form.steps - first);
      unpack(panels, first_output, {first, steps}, kShortRuns || !IsInteger(kInput) ? 2 : 1, unpacked);
      x.ForEachTile([&](Range rows) HWY_ATTR {
        const Tile tile{x.TileData(rows) + first * rows.count * StepBytes(kInput),
                        steps,
                        panels.run_steps,
                        {out[rows.first] + done, out.stride},
                        /*resumes=*/first > 0};
        WithTileRows<TileRows(kInput), IsInteger(kInput) ? kStreamedRows + 1 : 1>(
            rows.count, [&]<int kRows>() HWY_ATTR {
              MultiplyUnpackedTile<kInput, kShortRuns, kRows>({unpacked, upcoming, panels.has_mins}, tile);
            });
        upcoming.next += steps * upcoming.bytes_per_step;
      });
      first += Step::kAtOnce;
    } while (first < x.form.steps);
  }
}

template <int kBits, bool kHasTable, InputType kInput, bool kShortRuns>
void Multiply(const StagedRows& x, const Matrix& weights, Range outputs, FloatRows out) {
  const CodedPanels panels(weights, x.form);
  if constexpr (IsInteger(kInput)) {
    using Reader = CodeReader<kBits, kHasTable, kInput, kPanelVectors>;
    if (x.rows == 1) return MultiplyStreamed<Reader, kShortRuns, 1>(panels, x, outputs, out);
    if (x.rows == 2) return MultiplyStreamed<Reader, kShortRuns, 2>(panels, x, outputs, out);
  }
  MultiplyUnpacked<kInput, kShortRuns>(panels, Unpack<kBits, kHasTable, kInput>, x, outputs, out);
}

// A combination of codes, inputs and runs that has kernels.
struct Variant {
  int bits;
  bool has_table;
  InputType input;
  bool has_short_runs;
  decltype(Product::multiply) multiply;
};

template <int kBits, bool kHasTable, InputType kInput, bool kShortRuns = false>
constexpr Variant kVariant{kBits, kHasTable, kInput, kShortRuns,
                           Multiply<kBits, kHasTable, kInput, kShortRuns>};

constexpr bool kTable = true;
constexpr bool kPlain = false;
[[maybe_unused]] constexpr bool kShort = true;
constexpr InputType kFloats = InputType::kF32;
constexpr InputType kInt16 = InputType::kInt16;
constexpr InputType kInt8 = HWY_TARGET == HWY_AVX2 ? InputType::kInt8InHalves : InputType::kInt8;

// clang-format off
constexpr Variant kVariants[] = {
    kVariant<2, kPlain, kFloats>, kVariant<3, kTable, kFloats>, kVariant<4, kPlain, kFloats>,
    kVariant<4, kTable, kFloats>, kVariant<5, kPlain, kFloats>, kVariant<6, kPlain, kFloats>,
    kVariant<8, kPlain, kFloats>,
#if HWY_TARGET != HWY_SCALAR
    kVariant<2, kPlain, kInt8, kShort>,
    kVariant<3, kTable, kInt8>, kVariant<3, kTable, kInt8, kShort>,
    kVariant<4, kPlain, kInt8>,
    kVariant<4, kTable, kInt8>, kVariant<4, kTable, kInt8, kShort>,
    kVariant<5, kPlain, kInt8>,
    kVariant<6, kPlain, kInt8, kShort>,
    kVariant<8, kPlain, kInt16>,
#if HWY_TARGET == HWY_AVX2
    kVariant<3, kTable, kInt16>, kVariant<3, kTable, kInt16, kShort>, kVariant<4, kTable, kInt16>,
#else
    kVariant<6, kPlain, kInt8>, kVariant<8, kPlain, kInt8>,
#endif
#endif
};
// clang-format on

InputForm FormFor(const Matrix& weights, InputRounding rounding) {
  const int largest = LargestLevel(weights.encoding);
  InputForm form{.type = kFloats, .steps = weights.padded_cols() / kStepCols, .zero = largest};
  if (rounding != InputRounding::kNone && HWY_TARGET != HWY_SCALAR) {
    form.type = weights.encoding == Encoding::kInt8 && rounding == InputRounding::kFine ? kInt16 : kInt8;
    form.run_cols = weights.scaled_cols();
  }
  if (form.type == InputType::kInt8InHalves) {
    // Each 16-bit half of a word sums half of a run's products, and must not overflow. Where that leaves too
    // short a run, products of 16 bits are as fast.
    const auto most_cols = static_cast<int>(std::bit_floor(2U * 32767 / (127 * largest)));
    if (most_cols < kShortRunCols) form.type = kInt16;
    if (most_cols >= kShortRunCols) form.run_cols = std::min(form.run_cols, most_cols);
  }
  if (kHasSignedDot && form.type == kInt8 &&
      (HasTable(weights.encoding) || weights.encoding == Encoding::kInt8))
    form.zero = 0;
  form.tile_rows = TileRows(form.type);
  return form;
}

Product Choose(const Matrix& weights, InputRounding rounding, Isa) {
  const InputForm form = FormFor(weights, rounding);
  for (const Variant& variant : kVariants) {
    if (variant.bits == BitsOf(weights.encoding) && variant.has_table == HasTable(weights.encoding) &&
        variant.input == form.type && variant.has_short_runs == (form.run_cols == kShortRunCols)) {
      return {form, variant.multiply};
    }
  }
  Fail("there is no kernel for {} weights with a scale for each {} columns", Name(weights.encoding),
       weights.scaled_cols());
}

GemmKernels Table() { return {Choose}; }

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
GemmKernels GetIntegerGemmKernels(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
