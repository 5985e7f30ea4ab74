// Reading a panel of integer weights: its codes as the operands of dot products, and its scales as floats.
#if defined(MOIETY_CODE_READER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOIETY_CODE_READER_INL_H
#undef MOIETY_CODE_READER_INL_H
#else
#define MOIETY_CODE_READER_INL_H
#endif

#include "ops/code_place.h"
#include "ops/cpu/convert-inl.h"
#include "ops/cpu/decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {

template <class Vector>
HWY_INLINE Floats ToFloats(Vector integers) {
  return hn::ConvertTo(kF32, hn::BitCast(kAs<std::int32_t>, integers));
}

// A matrix of integer weights, with what the inner loops need computed in advance.
struct CodedPanels {
  CodedPanels(const Matrix& weights, const InputForm& form)
      : layout(weights),
        data(weights.data.address()),
        panel_bytes(weights.panel_bytes()),
        group_bytes(weights.group_bytes()),
        group_steps(weights.group_cols / kStepCols),
        run_steps(form.group_cols() / kStepCols),
        scale_bytes(weights.scale_bytes()),
        first_subgroup_byte(weights.first_subgroup_byte()),
        header_bytes(weights.header_bytes()),
        step_factor_bytes(weights.subgroup_bytes() * kStepCols / weights.subgroup_cols),
        half_factor_bytes(weights.subgroup_cols < kStepCols ? weights.subgroup_bytes() : 0),
        has_mins(weights.has_mins || weights.has_zeros),
        zero(form.zero) {
    // E4M3 factors are read as F16, which holds 1/256 of their values.
    if (weights.sub_scales == SubScales::kE4M3) gain = 256;
    if (!HasTable(weights.encoding)) return;
    const CodeTable& table = TableOf(weights.encoding);
    gain *= table.unit;
    std::ranges::transform(table.levels, operands.begin(), [&](int level) { return level + zero; });
  }

  MatrixLayout layout;
  const std::byte* data;
  std::int64_t panel_bytes;
  std::int64_t group_bytes;
  int group_steps;
  int run_steps;
  int scale_bytes;
  int first_subgroup_byte;
  int header_bytes;
  // The bytes from a subgroup's factors to those of the next step, and of the next half step.
  int step_factor_bytes;
  int half_factor_bytes;
  bool has_mins;  // A zero point is a minimum too, once it is multiplied by its scale.
  int zero;
  float gain = 1;
  std::array<std::uint8_t, 16> operands{};  // By code, if there is a table.
};

// The factors of one run, for some vectors of outputs: weight = scale * (operand - zero) + min.
template <int kVectors>
struct RunScales {
  Floats scales[kVectors];
  Floats mins[kVectors];  // Unset if the matrix has none.
};

// A cursor that moves along kVectors vectors of one panel's rows, a step at a time.
template <int kBits, bool kHasTable, InputType kType, int kWidth>
class CodeReader {
 public:
  static constexpr InputType kInput = kType;
  static constexpr int kVectors = kWidth;

  // `first_step` begins a group. Past the matrix's end, the last panel is read again.
  HWY_INLINE CodeReader(const CodedPanels& panels, int first_output, int first_step)
      : panels_(panels),
        row_(kVectors * kLanes < kPanelRows ? first_output % kPanelRows : 0),
        lines_(panels.data +
               std::min(first_output / kPanelRows, panels.layout.panels() - 1) * panels.panel_bytes +
               first_step / panels.group_steps * panels.group_bytes) {}

  // Must be called before a run's first step is read.
  template <bool kPrefetches>
  HWY_INLINE void BeginRun() {
    if (steps_left_ > 0) return;
    for (int byte = 0; kPrefetches && byte < panels_.header_bytes; byte += kLineBytes) Prefetch(byte);
    ReadGroupScales();
    factors_ = lines_ + panels_.first_subgroup_byte + row_;
    lines_ += panels_.header_bytes;
    steps_left_ = panels_.group_steps;
  }

  HWY_INLINE void PrefetchStep() const {
    MOIETY_UNROLL for (int line = 0; line < kBits; ++line) Prefetch(line * kLineBytes);
  }

  HWY_INLINE void NextStep() {
    lines_ += kBits * kLineBytes;
    factors_ += panels_.step_factor_bytes;
    --steps_left_;
  }

  // Returns a byte for each of a part's four columns.
  HWY_INLINE Words Bytes(int part, int vector) const {
    const CodePlace place(kBits, part);
    const std::byte* line = lines_ + place.line * kLineBytes + 4 * (row_ + vector * kLanes);
    Words codes = LoadWords(line);
    if constexpr (kBits < 8) codes = Masked(hn::ShiftRightSame(codes, place.shift), place.LowMask());
    if (place.straddles())
      codes |= Masked(hn::ShiftLeftSame(LoadWords(line + kLineBytes), place.low_bits), place.HighMask());
    return kHasTable ? LookUp(codes) : codes;
  }

#if HWY_TARGET != HWY_SCALAR
  // Returns the operand that multiplies a word of the step's inputs.
  HWY_INLINE Words Operand(int word, int vector) const {
    if constexpr (kInput == InputType::kInt16) {
      constexpr std::uint8_t kNone = 0x80;
      alignas(16) static constexpr std::array<std::uint8_t, 16> kSpreads[] = {
          {0, kNone, 1, kNone, 4, kNone, 5, kNone, 8, kNone, 9, kNone, 12, kNone, 13, kNone},
          {2, kNone, 3, kNone, 6, kNone, 7, kNone, 10, kNone, 11, kNone, 14, kNone, 15, kNone}};
      return LookUp16(Bytes(word / 2, vector), Repeated(kSpreads[word % 2]));
    }
    const Words bytes = Bytes(word, vector);
    return kHasSignedDot && kBits == 8 ? bytes ^ hn::Set(kWords, 0x80808080) : bytes;
  }
#endif

  // Returns the scales of the step's first half, or of its second.
  HWY_INLINE RunScales<kVectors> Scales(int half) const {
    RunScales<kVectors> run = group_;
    const MatrixLayout& layout = panels_.layout;
    const std::byte* factors = factors_ + half * panels_.half_factor_bytes;
    const auto at = [&](int vector, int table = 0) {
      return reinterpret_cast<const std::int8_t*>(factors) + table * kPanelRows + vector * kLanes;
    };
    // What GGUF's types have is known from their width, which spares the other tests.
    if (kBits == 2 && layout.has_subgroups()) {
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Words both = AsWords(LoadSomeBytes(at(v), kLanes));
        run.scales[v] *= ToFloats(Masked(both, 15));
        run.mins[v] *= ToFloats(Masked(hn::ShiftRight<4>(both), 15));
      }
    } else if (kBits < 8 && layout.sub_scales == SubScales::kInt8) {
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) run.scales[v] *=
          ToFloats(LoadSomeBytes(at(v), kLanes));
      if (kMayHaveMins && layout.has_mins) {
        MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) run.mins[v] *=
            ToFloats(LoadSomeBytes(at(v, 1), kLanes));
      }
    } else if (kBits == 4 && kHasTable && layout.has_subgroups()) {
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) run.scales[v] *=
          E4M3Over256(LoadSomeBytes(at(v), kLanes));
    }
    if (kMayHaveMins && layout.has_mins) {
      // The minimum moves from code 0 to the middle one, which the dot products count from.
      const Floats middle = hn::Set(kF32, 1 << (kBits - 1));
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) run.mins[v] =
          hn::MulAdd(run.scales[v], middle, run.mins[v]);
    }
    return run;
  }

  HWY_INLINE bool has_mins() const { return kMayHaveMins && panels_.has_mins; }

 private:
  static constexpr bool kMayHaveMins = !kHasTable;

  HWY_INLINE void Prefetch(int offset) const {
    __builtin_prefetch(lines_ + kPrefetchBytes + offset, 0, /*into L2*/ 2);
  }

  HWY_INLINE Words LookUp(Words codes) const {
#if HWY_TARGET == HWY_SCALAR
    auto bytes = std::bit_cast<std::array<std::uint8_t, 4>>(hn::GetLane(codes));
    for (std::uint8_t& byte : bytes) byte = panels_.operands[byte];
    return hn::Set(kWords, std::bit_cast<std::uint32_t>(bytes));
#else
    return LookUp16(Repeated(panels_.operands), codes);
#endif
  }

  HWY_INLINE void ReadGroupScales() {
    const MatrixLayout& layout = panels_.layout;
    const std::byte* const after_scales = lines_ + panels_.scale_bytes;
    WithScaleType(layout.scale_type, [&]<class T>(T) HWY_ATTR {
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
        group_.scales[v] = LoadFloats(reinterpret_cast<const T*>(lines_) + row_ + v * kLanes);
        if constexpr (kHasTable) group_.scales[v] *= hn::Set(kF32, panels_.gain);
      }
      if (!kMayHaveMins || !layout.has_mins) return;
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) group_.mins[v] =
          LoadFloats(reinterpret_cast<const T*>(after_scales) + row_ + v * kLanes);
    });
    if (!kMayHaveMins || HWY_LIKELY(!layout.has_zeros)) return;
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Ints zeros =
          LoadSomeBytes(reinterpret_cast<const std::uint8_t*>(after_scales) + row_ + v * kLanes, kLanes);
      group_.mins[v] = ToFloats(hn::Set(kAs<std::int32_t>, 1 << (kBits - 1)) - zeros) * group_.scales[v];
    }
  }

  const CodedPanels& panels_;
  int row_;
  const std::byte* lines_;
  const std::byte* factors_ = nullptr;
  int steps_left_ = 0;  // In the group.
  RunScales<kVectors> group_{};
};

}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
