// Reading panels of integer weights: its codes as the operands of dot products, and its scales as floats.
#if defined(MOIETY_CODE_READER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOIETY_CODE_READER_INL_H
#undef MOIETY_CODE_READER_INL_H
#else
#define MOIETY_CODE_READER_INL_H
#endif

#include <numeric>

#include "ops/code_place.h"
#include "ops/cpu/convert-inl.h"
#include "ops/cpu/decode-inl.h"
#include "ops/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {

template <class Vector>
HWY_INLINE Floats ToFloats(Vector integers) {
  return hn::ConvertTo(kF32, hn::BitCast(kAs<std::int32_t>, integers));
}

// A matrix of integer weights, with what the inner loops need computed in advance.
struct CodedPanels : Panels {
  CodedPanels(const Matrix& weights, const InputForm& form)
      : Panels(weights, form),
        run_steps(form.group_cols() / kStepCols),
        scale_bytes(weights.scale_bytes()),
        first_subgroup_byte(weights.first_subgroup_byte()),
        has_mins(weights.has_mins),
        has_zeros(weights.has_zeros),
        zero(form.zero) {
    if (!HasTable(weights.encoding)) return;
    const CodeTable& table = TableOf(weights.encoding);
    gain = table.unit * (weights.sub_scales == SubScales::kE4M3 ? 256.0F : 1.0F);
    std::ranges::transform(table.levels, operands.begin(), [&](int level) { return level + zero; });
  }

  int run_steps;
  int scale_bytes;
  int first_subgroup_byte;
  bool has_mins;
  bool has_zeros;
  int zero;
  // For an encoding with a table: a factor of every scale, and each code's operand.
  float gain = 1;
  std::array<std::uint8_t, 16> operands{};
};

// The columns that have one scale.
enum class Scaling : std::uint8_t { kGroups, kSteps, kHalfSteps };

inline Scaling ScalingOf(const MatrixLayout& layout) {
  if (!layout.has_subgroups()) return Scaling::kGroups;
  return layout.subgroup_cols < kStepCols ? Scaling::kHalfSteps : Scaling::kSteps;
}

// A cursor that moves along the weights of kVectors vectors of outputs. A weight is
// scale * (operand - zero) + min.
template <int kBits, bool kHasTable, Scaling kScaling, int kVectors>
class CodeReader {
 public:
  // The codes repeat their places after this many parts.
  static constexpr int kPeriodParts = kStepParts / std::gcd(kBits, kStepParts);

  // Each width with subgroups comes in one format, whose tables are therefore known here.
  static constexpr bool kMayHaveMins = !kHasTable && kBits != 6;
  static constexpr SubScales kSubScales = kScaling == Scaling::kGroups ? SubScales::kNone
                                          : kBits == 2                 ? SubScales::kNibbles
                                          : kBits == 4 && kScaling == Scaling::kHalfSteps ? SubScales::kE4M3
                                                                                          : SubScales::kInt8;
  static constexpr int kSubgroupBytes =
      MatrixLayout{.has_mins = kMayHaveMins, .sub_scales = kSubScales}.subgroup_bytes();

  // Returns whether this is the reader for a layout.
  static bool Reads(const MatrixLayout& layout) {
    return BitsOf(layout.encoding) == kBits && HasTable(layout.encoding) == kHasTable &&
           ScalingOf(layout) == kScaling && layout.sub_scales == kSubScales &&
           (layout.has_subgroups() ? layout.has_mins == kMayHaveMins : kMayHaveMins || !layout.has_mins);
  }

  HWY_INLINE CodeReader(const CodedPanels& panels, int first_output, PrefetchShare prefetch)
      : panels_(panels), columns_(panels, first_output, prefetch) {}

  // Moves past a group's header.
  HWY_INLINE void BeginGroup() {
    header_ = offset_;
    offset_ += panels_.header_bytes;
    columns_.AimPrefetches(header_);
    std::int64_t line = header_;
    do columns_.Prefetch();
    while ((line += kLineBytes) < offset_);
    columns_.LoadScales(header_, panels_.scale_type, scales_);
    if constexpr (kHasTable) {
      MOIETY_UNROLL for (Floats& scale : scales_) scale *= hn::Set(kF32, panels_.gain);
    }
  }

  // Moves past some lines, and prefetches as many.
  HWY_INLINE void Advance(int lines) {
    MOIETY_UNROLL for (int i = 0; i < lines; ++i, offset_ += kLineBytes) columns_.Prefetch();
  }

  // Returns a byte for each of a part's four columns. The part counts from the cursor.
  HWY_INLINE Words Bytes(int part, int vector) const {
    const CodePlace place(kBits, part);
    const std::uint32_t* words =
        columns_.template At<std::uint32_t>(vector, offset_ + place.line * kLineBytes);
    Words codes = LoadWords(words);
    if constexpr (kBits < 8) codes = Masked(hn::ShiftRightSame(codes, place.shift), place.LowMask());
    if (place.straddles())
      codes |= Masked(hn::ShiftLeftSame(LoadWords(words + kPanelRows), place.low_bits), place.HighMask());
    return kHasTable ? LookUp(codes) : codes;
  }

  // Returns the Bytes of all parts of a step, a line each. Codes that are no bytes yet are widened into
  // `room`.
  HWY_INLINE const void* Step(int vector, Words (&room)[kStepParts]) const {
    if constexpr (kBits == 8) return columns_.template At<std::uint32_t>(vector, offset_);
    MOIETY_UNROLL for (int part = 0; part < kStepParts; ++part) room[part] = Bytes(part, vector);
    return room;
  }

  // Returns the offset of the first subgroup's factors, which Scales and Mins take.
  HWY_INLINE std::int64_t first_factors() const { return header_ + panels_.first_subgroup_byte; }

  HWY_INLINE void Scales(std::int64_t factors, Floats (&scales)[kVectors]) const {
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
      if constexpr (kScaling == Scaling::kGroups) {
        scales[v] = scales_[v];
      } else if constexpr (kSubScales == SubScales::kNibbles) {
        scales[v] = scales_[v] * ToFloats(Masked(AsWords(LoadBytes<std::uint8_t>(v, factors)), 15));
      } else {
        const Ints bytes = LoadBytes<std::int8_t>(v, factors);
        scales[v] = scales_[v] * (kSubScales == SubScales::kE4M3 ? E4M3Over256(bytes) : ToFloats(bytes));
      }
    }
  }

  // A zero point is a minimum too, once it is multiplied by its scale.
  HWY_INLINE bool has_mins() const {
    if (kScaling != Scaling::kGroups || !kMayHaveMins) return kMayHaveMins;
    return panels_.has_mins || panels_.has_zeros;
  }

  HWY_INLINE void GroupMins(Floats (&mins)[kVectors]) const {
    const std::int64_t table = header_ + panels_.scale_bytes;
    if (kScaling != Scaling::kGroups || panels_.has_mins)
      return columns_.LoadScales(table, panels_.scale_type, mins);
    const Floats middle = hn::Set(kF32, 1 << (kBits - 1));
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) mins[v] =
        (middle - ToFloats(LoadBytes<std::uint8_t>(v, table))) * scales_[v];
  }

  HWY_INLINE void Mins(std::int64_t factors, const Floats (&of_group)[kVectors],
                       Floats (&mins)[kVectors]) const {
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
      if constexpr (kScaling == Scaling::kGroups) {
        mins[v] = of_group[v];
      } else if constexpr (kSubScales == SubScales::kNibbles) {
        mins[v] = of_group[v] * ToFloats(hn::ShiftRight<4>(LoadBytes<std::uint8_t>(v, factors)));
      } else {
        mins[v] = of_group[v] * ToFloats(LoadBytes<std::int8_t>(v, factors + kPanelRows));
      }
    }
    if constexpr (kBits == 5) {
      // These codes count from the middle one, so that their sums stay small.
      Floats scales[kVectors];
      Scales(factors, scales);
      MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) mins[v] =
          hn::MulAdd(scales[v], hn::Set(kF32, 16), mins[v]);
    }
  }

 private:
  template <class T>
  HWY_INLINE Ints LoadBytes(int vector, std::int64_t offset) const {
    return LoadSomeBytes(columns_.template At<T>(vector, offset), kLanes);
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

  const CodedPanels& panels_;
  Columns<kVectors> columns_;
  // Offsets in the panels: of the next line, and of the group's header.
  std::int64_t offset_ = 0;
  std::int64_t header_ = 0;
  Floats scales_[kVectors];  // The group's.
};

}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
