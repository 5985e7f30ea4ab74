// Packs a panel's rows. Every table of a panel has a place for each row, so packing is a transposition.

#include <bit>

#include "ops/code_place.h"
#include "ops/cpu/pack_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/pack_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/convert-inl.h"
#include "ops/cpu/shuffle-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

constexpr int kWordsAtOnce = std::max(kLanes, kStepParts);
static_assert(4 * kWordsAtOnce <= PanelRows::kSlackBytes);

// Calls use(first word, first row, columns) for runs of kWordsAtOnce words of a table with `row_bytes` a row.
// A column has one word of kLanes rows. The last run may reach past its row.
template <class Use>
HWY_INLINE void ForEachRun(const void* table, std::int64_t row_bytes, const Use& use) {
  for (int word = 0; 4 * word < row_bytes; word += kWordsAtOnce) {
    for (int row = 0; row < kPanelRows; row += kLanes) {
      Words columns[kWordsAtOnce];
      MOIETY_UNROLL for (int first = 0; first < kWordsAtOnce; first += kLanes) {
        const std::byte* corner = static_cast<const std::byte*>(table) + row * row_bytes + 4 * (word + first);
        Words square[kLanes];
        MOIETY_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = LoadWords(corner + i * row_bytes);
        Transpose(square);
        MOIETY_UNROLL for (int i = 0; i < kLanes; ++i) columns[first + i] = square[i];
      }
      use(word, row, columns);
    }
  }
}

// The places of a table's entries in a panel: `per_group` of them in each group, `stride` bytes apart.
class Places {
 public:
  Places(std::byte* first, std::int64_t group_bytes, int per_group = 1, int stride = 0)
      : first_(first),
        group_bytes_(group_bytes),
        shift_(std::countr_zero<unsigned>(per_group)),
        stride_(stride) {}

  std::byte* operator[](int entry) const {
    return first_ + (entry >> shift_) * group_bytes_ + (entry & ((1 << shift_) - 1)) * stride_;
  }

 private:
  std::byte* first_;
  std::int64_t group_bytes_;
  int shift_;
  int stride_;
};

// Packs codes, of which each byte keeps kBits bits. An entry of `steps` is the lines of kStepParts words.
template <int kBits>
void PackCodes(const void* codes, std::int64_t row_bytes, Places steps) {
  ForEachRun(codes, row_bytes, [&](int word, int row, const Words* columns) MOIETY_INLINE_LAMBDA {
    MOIETY_UNROLL for (int first = 0; first < kWordsAtOnce; first += kStepParts) {
      if (4 * (word + first) >= row_bytes) break;
      Words lines[kBits];
      MOIETY_UNROLL for (Words& line : lines) line = hn::Zero(kWords);
      MOIETY_UNROLL for (int part = 0; part < kStepParts; ++part) {
        const CodePlace place(kBits, part);
        const Words column = columns[first + part];
        lines[place.line] |= hn::ShiftLeftSame(column & hn::Set(kWords, place.LowMask()), place.shift);
        if (place.straddles())
          lines[place.line + 1] |=
              hn::ShiftRightSame(column & hn::Set(kWords, place.HighMask()), place.low_bits);
      }
      auto* target = reinterpret_cast<std::uint32_t*>(steps[(word + first) / kStepParts]) + row;
      MOIETY_UNROLL for (int line = 0; line < kBits; ++line)
          hn::StoreU(lines[line], kWords, target + line * kPanelRows);
    }
  });
}

void PackScales(const float* scales, int groups, DType type, Places places) {
  ForEachRun(scales, 4 * groups, [&](int word, int row, const Words* columns) MOIETY_INLINE_LAMBDA {
    for (int i = 0; i < std::min(kWordsAtOnce, groups - word); ++i) {
      std::byte* target = places[word + i] + row * SizeOf(type);
      if (type == DType::kF32) {
        hn::StoreU(columns[i], kWords, reinterpret_cast<std::uint32_t*>(target));
      } else if (type == DType::kF16) {
        hn::StoreU(F16::Round(AsFloats(columns[i])), kAs<F16::Stored>,
                   reinterpret_cast<F16::Stored*>(target));
      } else {
        hn::StoreU(hn::TruncateTo(kAs<std::uint16_t>, hn::ShiftRight<16>(columns[i])), kAs<std::uint16_t>,
                   reinterpret_cast<std::uint16_t*>(target));
      }
    }
  });
}

void PackBytes(const std::uint8_t* bytes, int count, Places places) {
  ForEachRun(bytes, count, [&](int word, int row, const Words* columns) MOIETY_INLINE_LAMBDA {
    for (int i = 0; i < std::min(4 * kWordsAtOnce, count - 4 * word); ++i) {
      hn::StoreU(hn::TruncateTo(kAs<std::uint8_t>, hn::ShiftRightSame(columns[i / 4], i % 4 * 8)),
                 kAs<std::uint8_t>, reinterpret_cast<std::uint8_t*>(places[4 * word + i]) + row);
    }
  });
}

void Pack(const MatrixLayout& layout, const CodedRow& rows, std::byte* panel) {
  const std::int64_t row_bytes = PanelRows::CodeBytes(layout);
  const int groups = layout.groups();
  if (groups == 0) return PackCodes<8>(rows.codes, row_bytes, {panel, kStepParts * kLineBytes});

  const std::int64_t group_bytes = layout.group_bytes();
  std::byte* const after_scales = panel + layout.scale_bytes();
  PackScales(rows.scales, groups, layout.scale_type, {panel, group_bytes});
  if (layout.has_mins) PackScales(rows.mins, groups, layout.scale_type, {after_scales, group_bytes});
  if (layout.has_zeros) PackBytes(rows.zeros, groups, {after_scales, group_bytes});
  const int subgroups = layout.subgroups_per_group();
  for (int offset = 0; subgroups > 0 && offset < layout.subgroup_bytes(); offset += kPanelRows) {
    PackBytes(
        offset == 0 ? rows.sub_scales : rows.sub_mins, groups * subgroups,
        {panel + layout.first_subgroup_byte() + offset, group_bytes, subgroups, layout.subgroup_bytes()});
  }
  WithCodeBits(layout.encoding, []<int kBits> { return &PackCodes<kBits>; })(
      rows.codes, row_bytes,
      {panel + layout.header_bytes(), group_bytes, layout.group_cols / kMinGroupCols,
       static_cast<int>(layout.code_bytes(kMinGroupCols))});
}

PackKernel Table() { return Pack; }

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
PackKernel GetPackKernel(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
