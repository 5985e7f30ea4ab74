// The GEMM kernels of integer weights: one register-tiled loop, instantiated for each width of the codes,
// type of the inputs, and tile shape.

#include "base/error.h"
#include "ops/cpu/amx.h"
#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/integer_gemm_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/code_reader-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

#if HWY_TARGET != HWY_SCALAR

// The GEMM micro-kernel: a register tile of kRows rows. It sums each run in integers, then scales that sum
// and adds it to the total. With kAmxRows, the integers are summed on AMX's tiles.
template <int kBits, bool kHasTable, Scaling kScaling, InputType kInput, int kRows>
class TileProduct {
 public:
  // With few rows the GEMM is memory-bound, and memory is fastest read as one stream: a panel at a time.
  static constexpr int kVectors = kRows <= kSinglePanelRows ? kPanelRows / kLanes : 2;
  using Narrow = TileProduct;

  static HWY_NOINLINE void Run(const CodedPanels& panels, const Tile& tile) {
    Reader weights(panels, tile.first_output, tile.PrefetchFor(kRows));
    Floats totals[kRows * kVectors];
    MOIETY_UNROLL for (Floats& total : totals) total = hn::Zero(kF32);
    const std::byte* x = tile.x;
    const std::byte* const end = x + panels.steps * kTileStepBytes;
    const std::int64_t group_bytes = panels.group_steps * kTileStepBytes;
    while (x < end) {
      const std::byte* const group_end = x + std::min(group_bytes, end - x);
      weights.BeginGroup();
      if (weights.has_mins()) AddMins(panels, weights, x, group_end, totals);
      AddGroup(panels, weights, x, group_end, totals);
      x = group_end;
    }
    MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
      hn::StoreU(totals[i], kF32, tile.out[i / kVectors] + i % kVectors * kLanes);
    }
  }

 private:
  using Reader = CodeReader<kBits, kHasTable, kScaling, kVectors>;
  using Sums = Words[kRows][kVectors];

  static constexpr bool kUsesAmx = kRows == kAmxRows;
  static constexpr int kStepBytes = StepBytes(kInput);
  static constexpr std::int64_t kTileStepBytes = kRows * kStepBytes;
  static constexpr int kRunsPerStep = kScaling == Scaling::kHalfSteps ? 2 : 1;
  static constexpr int kHalfParts = kStepParts / 2;
  static constexpr int kPartWords = ValueBytes(kInput);
  static constexpr int kPartBytes = 4 * kPartWords;
  // The parts in one pass of the innermost loop. A small tile would spend much of its time on that loop's
  // counting, and GCC runs out of registers if it unrolls a large one.
  static constexpr int kPassParts =
      std::max(Reader::kPeriodParts, kRows* kVectors <= 8 ? kStepParts / kPartWords : 1);

  // Returns the bytes of the inputs of a run, or of a step if that is more.
  static HWY_INLINE std::int64_t RunBytes(const CodedPanels& panels) {
    return (kScaling == Scaling::kGroups ? panels.run_steps : 1) * kTileStepBytes;
  }

  static HWY_INLINE const StepHeader& HeaderOf(const std::byte* step, int row) {
    return reinterpret_cast<const StepHeader*>(step + (row + 1) * kStepBytes)[-1];
  }

  // Returns the operand that multiplies one word of a part's inputs.
  static HWY_INLINE Words Operand(Words bytes, int word) {
    if constexpr (kInput == InputType::kInt16) {
      constexpr std::uint8_t kNone = 0x80;
      alignas(16) static constexpr std::array<std::uint8_t, 16> kSpreads[] = {
          {0, kNone, 1, kNone, 4, kNone, 5, kNone, 8, kNone, 9, kNone, 12, kNone, 13, kNone},
          {2, kNone, 3, kNone, 6, kNone, 7, kNone, 10, kNone, 11, kNone, 14, kNone, 15, kNone}};
      return LookUp16(bytes, Repeated(kSpreads[word]));
    }
    return kHasSignedDot && kBits == 8 ? bytes ^ hn::Set(kWords, 0x80808080) : bytes;
  }

  template <int kFirstPart, int kEndPart>
  static HWY_INLINE void Add(const Reader& weights, const std::byte* x, Sums& sums) {
    MOIETY_UNROLL for (int word = kFirstPart * kPartWords; word < kEndPart * kPartWords; ++word) {
      Words operands[kVectors];
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) operands[v] =
          Operand(weights.Bytes(word / kPartWords, v), word % kPartWords);
      MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
        const Words inputs = BroadcastWord(x + r * kStepBytes + 4 * word);
        MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
            AddDot<kInput>(operands[v], inputs, sums[r][v]);
      }
    }
  }

  static HWY_INLINE void AddMins(const CodedPanels& panels, const Reader& weights, const std::byte* x,
                                 const std::byte* end, Floats* totals) {
    Floats of_group[kVectors];
    weights.GroupMins(of_group);
    Floats sums[kRows * kVectors];
    MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) sums[i] = totals[i];
    std::int64_t factors = weights.first_factors();
    do {
      MOIETY_UNROLL for (int half = 0; half < kRunsPerStep; ++half, factors += Reader::kSubgroupBytes) {
        Floats mins[kVectors];
        weights.Mins(factors, of_group, mins);
        MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
          sums[i] = hn::MulAdd(mins[i % kVectors], hn::Set(kF32, HeaderOf(x, i / kVectors).runs[half].sum),
                               sums[i]);
        }
      }
    } while ((x += RunBytes(panels)) < end);
    MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) totals[i] = sums[i];
  }

  static HWY_INLINE void AddGroup(const CodedPanels& panels, Reader& weights, const std::byte* x,
                                  const std::byte* end, Floats* totals) {
    std::int64_t factors = weights.first_factors();
    do {
      if constexpr (kUsesAmx) {
        AddRun(weights, factors, x, 0, totals, [&](Sums& sums) MOIETY_INLINE_LAMBDA {
          x = SumOnTiles(weights, x, std::min(x + RunBytes(panels), end), sums);
        });
      } else if constexpr (kRunsPerStep == 1) {
        const std::byte* const run_end = std::min(x + RunBytes(panels), end);
        AddRun(weights, factors, x, 0, totals, [&](Sums& sums) MOIETY_INLINE_LAMBDA {
          do {
            MOIETY_KEEP_LOOP for (int part = 0; part < kStepParts; part += kPassParts) {
              Add<0, kPassParts>(weights, x + part * kPartBytes, sums);
              weights.Advance(kPassParts * kBits / 8);
            }
            x += kTileStepBytes;
          } while (kScaling == Scaling::kGroups && x < run_end);
        });
      } else if constexpr (Reader::kPeriodParts < kStepParts) {
        MOIETY_KEEP_LOOP for (int half = 0; half < 2; ++half) {
          AddRun(weights, factors + half * Reader::kSubgroupBytes, x, half, totals,
                 [&](Sums& sums) MOIETY_INLINE_LAMBDA {
                   Add<0, kHalfParts>(weights, x + half * kHalfParts * kPartBytes, sums);
                 });
          weights.Advance(kBits / 2);
        }
      } else {
        AddRun(weights, factors, x, 0, totals,
               [&](Sums& sums) MOIETY_INLINE_LAMBDA { Add<0, kHalfParts>(weights, x, sums); });
        AddRun(weights, factors + Reader::kSubgroupBytes, x, 1, totals,
               [&](Sums& sums) MOIETY_INLINE_LAMBDA { Add<kHalfParts, kStepParts>(weights, x, sums); });
        weights.Advance(kBits);
      }
      if constexpr (kRunsPerStep == 2) x += kTileStepBytes;
      factors += kRunsPerStep * Reader::kSubgroupBytes;
    } while (x < end);
  }

#if HWY_TARGET == HWY_AVX3
  // Sets the sums to the products of the steps up to `end`. Returns `end`.
  static HWY_INLINE const std::byte* SumOnTiles(Reader& weights, const std::byte* x, const std::byte* end,
                                                Sums& sums) {
    MOIETY_AMX_ZERO(kSumsTile);
    MOIETY_AMX_ZERO(kSumsTile + 1);
    for (; x < end; x += kTileStepBytes, weights.Advance(kBits)) {
      Words widened[kVectors][kStepParts];
      MOIETY_AMX_LOAD(kInputsTile, x, kStepBytes);
      MOIETY_AMX_LOAD(kWeightsTile, weights.Step(0, widened[0]), kLineBytes);
      MOIETY_AMX_DOT(kSumsTile, kInputsTile, kWeightsTile);
      MOIETY_AMX_LOAD(kWeightsTile + 1, weights.Step(1, widened[1]), kLineBytes);
      MOIETY_AMX_DOT(kSumsTile + 1, kInputsTile, kWeightsTile + 1);
    }
    MOIETY_AMX_STORE(kSumsTile, &sums[0][0], kVectors * kLineBytes);
    MOIETY_AMX_STORE(kSumsTile + 1, &sums[0][1], kVectors * kLineBytes);
    return end;
  }
#endif

  // Adds a run to the totals. Its scales are worked out first, while the registers are free.
  template <class AddDots>
  static HWY_INLINE void AddRun(const Reader& weights, std::int64_t factors, const std::byte* step, int half,
                                Floats* totals, const AddDots& add_dots) {
    Floats run_scales[kVectors];
    weights.Scales(factors, run_scales);
    // When sums and totals do not both fit the registers, forces the totals and the scales into memory.
    Floats* scales = run_scales;
    if constexpr (2 * kRows * kVectors + 8 > kRegisters) asm volatile("" : "+r"(totals), "+r"(scales));
    Sums sums;
    const auto offset_of = [&](int r) MOIETY_INLINE_LAMBDA {
      return hn::Set(kWords, HeaderOf(step, r).runs[half].offset);
    };
    if constexpr (!kUsesAmx) {
      MOIETY_UNROLL for (int r = 0; r < kRows; ++r) {
        MOIETY_UNROLL for (Words& sum : sums[r]) sum = offset_of(r);
      }
    }
    add_dots(sums);
    MOIETY_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
      Words sum = sums[i / kVectors][i % kVectors];
      if constexpr (kUsesAmx) sum += offset_of(i / kVectors);
      const Floats scale = scales[i % kVectors] * hn::Set(kF32, HeaderOf(step, i / kVectors).scale);
      totals[i] = hn::MulAdd(FinishDot<kInput>(sum), scale, totals[i]);
    }
  }
};

#endif

// Adds the products of some columns of every row.
template <int kVectors>
HWY_NOINLINE void AddProducts(const StagedRows& x, int first_col,
                              const Floats (&weights)[kShortRunCols][kVectors], FloatRows out) {
  for (int r = 0; r < x.rows; ++r) {
    const auto* inputs = reinterpret_cast<const float*>(x.TileData({r, 1})) + first_col;
    Floats sums[kVectors];
    MOIETY_UNROLL for (Floats& sum : sums) sum = hn::Zero(kF32);
    MOIETY_UNROLL for (int i = 0; i < kShortRunCols * kVectors; ++i) sums[i % kVectors] = hn::MulAdd(
        weights[i / kVectors][i % kVectors], hn::Set(kF32, inputs[i / kVectors]), sums[i % kVectors]);
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v)
        hn::StoreU(LoadFloats(out[r] + v * kLanes) + sums[v], kF32, out[r] + v * kLanes);
  }
}

// Dequantises one half of the step at a reader's cursor.
template <class Reader, int kVectors>
HWY_INLINE void Dequantize(const Reader& weights, std::int64_t factors, int half, int zero,
                           Floats (&values)[kShortRunCols][kVectors]) {
  constexpr int kParts = kStepParts / 2;
  Floats scales[kVectors];
  Floats mins[kVectors];
  weights.Scales(factors, scales);
  MOIETY_UNROLL for (Floats& min : mins) min = hn::Zero(kF32);
  if (weights.has_mins()) {
    weights.GroupMins(mins);
    weights.Mins(factors, mins, mins);
  }
  MOIETY_KEEP_LOOP for (int i = 0; i < kParts * kVectors; ++i) {
    const int v = i % kVectors;
    const Words bytes = weights.Bytes(half * kParts + i / kVectors, v);
    MOIETY_UNROLL for (int col = 0; col < 4; ++col) {
      const Words level = Masked(hn::ShiftRightSame(bytes, 8 * col), 0xFF) - hn::Set(kWords, zero);
      values[i / kVectors * 4 + col][v] = hn::MulAdd(ToFloats(level), scales[v], mins[v]);
    }
  }
}

// The GEMM for fp32 inputs, which only the float32 mode and the portable path have. It dequantises half a
// step of a panel, and passes all rows over that.
template <int kBits, bool kHasTable, Scaling kScaling>
void MultiplyExactly(const StagedRows& x, const Matrix& matrix, Range outputs, FloatRows out,
                     const std::byte* /*next_weights*/) {
  constexpr int kVectors = std::min(kPanelRows / kLanes, 4);
  const CodedPanels panels(matrix, x.form);
  const int cols = matrix.padded_cols();
  for (int done = 0; done < outputs.count; done += kVectors * kLanes) {
    CodeReader<kBits, kHasTable, kScaling, kVectors> weights(panels, outputs.first + done, {});
    for (int r = 0; r < x.rows; ++r) std::fill_n(out[r] + done, kVectors * kLanes, 0.0F);
    for (int first = 0; first < cols; first += matrix.group_cols) {
      weights.BeginGroup();
      for (int col = 0; col < std::min(matrix.group_cols, cols - first); col += kShortRunCols) {
        const int half = col / kShortRunCols % 2;
        Floats values[kShortRunCols][kVectors];
        Dequantize(weights, weights.first_factors() + col / matrix.subgroup_cols * weights.kSubgroupBytes,
                   half, panels.zero, values);
        if (half == 1) weights.Advance(kBits);
        AddProducts(x, first + col, values, {out.data + done, out.stride});
      }
    }
  }
}

using Multiply = decltype(Product::multiply);

// The kernels of one kind of codes and scales.
struct Variant {
  bool (*reads)(const MatrixLayout&);
  Multiply exact;
  // By the type of the inputs. Null where no encoding needs it.
  Multiply int8_in_halves = nullptr;
  Multiply int8 = nullptr;
  Multiply int16 = nullptr;
  Multiply amx = nullptr;  // Takes the inputs of `int8`.
};

// The inputs that a variant takes on AVX2, where that depends on the size of its levels. Other instruction
// sets multiply any bytes.
enum Avx2Inputs { kHalves = 1, kBytes = 2 };

template <int kBits, bool kHasTable, Scaling kScaling>
struct Kernels {
#if HWY_TARGET != HWY_SCALAR
  template <InputType kInput>
  struct For {
    template <int kRows>
    using Kernel = TileProduct<kBits, kHasTable, kScaling, kInput, kRows>;

    static constexpr Multiply kMultiply = MultiplyTiles<Kernel, kShortTileRows, CodedPanels>;
  };
#endif

#if HWY_TARGET == HWY_AVX3
  static void MultiplyWithAmx(const StagedRows& x, const Matrix& weights, Range outputs, FloatRows out,
                              const std::byte* next_weights) {
    if (x.rows < kAmxRows) return For<InputType::kInt8>::kMultiply(x, weights, outputs, out, next_weights);
    // The process's other libraries may configure the tiles differently between two calls.
    static constexpr AmxConfig kConfig;
    MOIETY_AMX_CONFIGURE(kConfig);
    MultiplyTiles<For<InputType::kInt8>::template Kernel, kAmxRows, CodedPanels>(x, weights, outputs, out,
                                                                                 next_weights);
    MOIETY_AMX_RELEASE();
  }
#endif

  template <int kOnAvx2>
  static constexpr Variant With() {
    Variant variant{CodeReader<kBits, kHasTable, kScaling, 1>::Reads,
                    MultiplyExactly<kBits, kHasTable, kScaling>};
#if HWY_TARGET != HWY_SCALAR
    constexpr bool kIsAvx2 = HWY_TARGET == HWY_AVX2;
    if constexpr (kIsAvx2 && (kOnAvx2 & kHalves) != 0)
      variant.int8_in_halves = For<InputType::kInt8InHalves>::kMultiply;
    if constexpr (!kIsAvx2 || (kOnAvx2 & kBytes) != 0) variant.int8 = For<InputType::kInt8>::kMultiply;
    if constexpr (kBits == 8) variant.int16 = For<InputType::kInt16>::kMultiply;
#endif
#if HWY_TARGET == HWY_AVX3
    if constexpr (kScaling != Scaling::kHalfSteps) variant.amx = MultiplyWithAmx;
#endif
    return variant;
  }
};

constexpr bool kTable = true;
constexpr bool kPlain = false;

constexpr Variant kVariants[] = {
    Kernels<8, kPlain, Scaling::kGroups>::With<0>(),                    // int8, Q8_0
    Kernels<4, kPlain, Scaling::kGroups>::With<kHalves>(),              // int4, Q4_0, Q4_1
    Kernels<4, kPlain, Scaling::kSteps>::With<kHalves>(),               // Q4_K
    Kernels<4, kTable, Scaling::kGroups>::With<kHalves | kBytes>(),     // MXFP4; IQ4_NL
    Kernels<4, kTable, Scaling::kSteps>::With<kHalves | kBytes>(),      // IQ3_S; IQ3_XXS, IQ4_XS
    Kernels<4, kTable, Scaling::kHalfSteps>::With<kHalves>(),           // NVFP4
    Kernels<5, kPlain, Scaling::kGroups>::With<kHalves>(),              // int5, Q5_0, Q5_1
    Kernels<5, kPlain, Scaling::kSteps>::With<kHalves>(),               // Q5_K
    Kernels<6, kPlain, Scaling::kGroups>::With<kBytes>(),               // int6
    Kernels<6, kPlain, Scaling::kHalfSteps>::With<kHalves>(),           // Q6_K
    Kernels<3, kTable, Scaling::kGroups>::With<kHalves>(),              // int3
    Kernels<3, kTable, Scaling::kSteps>::With<kBytes>(),                // IQ1_S, IQ2_XXS
    Kernels<3, kTable, Scaling::kHalfSteps>::With<kHalves | kBytes>(),  // IQ1_M, Q3_K; IQ2_S, IQ2_XS
    Kernels<2, kPlain, Scaling::kHalfSteps>::With<kHalves>(),           // Q2_K
};

Product Choose(const Matrix& weights, InputRounding rounding, Isa isa) {
  const Variant* variant =
      std::ranges::find_if(kVariants, [&](const Variant& each) { return each.reads(weights); });
  if (variant == std::end(kVariants))
    Fail("there is no kernel for {} weights with a scale for each {} columns", Name(weights.encoding),
         weights.scaled_cols());
  const int largest = LargestLevel(weights.encoding);
  // A minimum belongs to code 0, and up to 4 bits the codes are small enough as they are.
  InputForm form{.steps = weights.padded_cols() / kStepCols,
                 .zero = weights.has_mins && largest <= 8 ? 0 : largest};
  if (rounding == InputRounding::kNone || HWY_TARGET == HWY_SCALAR) return {form, variant->exact};

  form.run_cols = weights.scaled_cols();
  // Taller tiles would keep their totals in memory, which costs more than unpacking the codes more often.
  form.tile_rows = kShortTileRows;
  if (variant->int16 != nullptr && (rounding == InputRounding::kFine || variant->int8 == nullptr)) {
    form.type = InputType::kInt16;
    form.largest = 32767;
    return {form, variant->int16};
  }
  form.largest = 127;
  // Each 16-bit half of a word sums half of a run's products, and must not overflow.
  const auto most_cols = static_cast<int>(std::bit_floor(2U * 32767 / (127 * largest)));
  if (variant->int8_in_halves != nullptr && most_cols >= std::min(form.run_cols, kStepCols)) {
    form.type = InputType::kInt8InHalves;
    form.run_cols = std::min(form.run_cols, most_cols);
    return {form, variant->int8_in_halves};
  }
  form.type = InputType::kInt8;
  // IQ4's levels take 8 bits, which leaves 7 for the inputs. Their error is then a fiftieth of the weights'
  // own.
  if (HWY_TARGET == HWY_AVX2) form.largest = std::min(127, 32767 / (4 * largest));
  if (kHasSignedDot && (HasTable(weights.encoding) || weights.encoding == Encoding::kInt8)) form.zero = 0;
  if (isa != Isa::kAmx || variant->amx == nullptr) return {form, variant->int8};
  form.tile_rows = kAmxRows;
  return {form, variant->amx};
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
