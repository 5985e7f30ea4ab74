#include "ops/panel.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <utility>

#include "ops/code_place.h"

namespace moiety {
namespace {

using FourWords = std::uint32_t __attribute__((vector_size(16)));

// Interleaves the rows of a 4 x 4 square of words. Two calls transpose the square.
void Shuffle(FourWords (&square)[4]) {
  const auto [a, b, c, d] = square;
  square[0] = __builtin_shufflevector(a, c, 0, 4, 1, 5);
  square[1] = __builtin_shufflevector(a, c, 2, 6, 3, 7);
  square[2] = __builtin_shufflevector(b, d, 0, 4, 1, 5);
  square[3] = __builtin_shufflevector(b, d, 2, 6, 3, 7);
}

// Loads four words of each of four rows, transposed.
void LoadSquare(const std::byte* rows, std::int64_t row_bytes, FourWords (&square)[4]) {
  for (int i = 0; i < 4; ++i) std::memcpy(&square[i], rows + i * row_bytes, sizeof(FourWords));
  Shuffle(square);
  Shuffle(square);
}

// Packs `words` words of each row into lines, 32 bytes of four rows at a time. Each byte keeps kBits bits.
template <int kBits>
void Interleave(const std::byte* rows, std::int64_t row_bytes, int words, std::byte* lines) {
  // Works in blocks of words, since 16 rows a power of two apart would evict each other from an 8-way cache.
  constexpr int kBlock = 16;
  for (int block = 0; block < words; block += kBlock) {
    for (int row = 0; row < kPanelRows; row += 4) {
      for (std::int64_t word = block; word < std::min(block + kBlock, words); word += kStepParts) {
        FourWords parts[2][4];
        for (int half = 0; half < 2; ++half)
          LoadSquare(rows + row * row_bytes + 4 * (word + 4 * half), row_bytes, parts[half]);
        FourWords packed[kBits] = {};
#pragma GCC unroll 8
        for (int part = 0; part < kStepParts; ++part) {
          const CodePlace place(kBits, part);
          const FourWords codes = parts[part / 4][part % 4];
          packed[place.line] |= (codes & place.LowMask()) << place.shift;
          if (place.straddles()) packed[place.line + 1] |= (codes & place.HighMask()) >> place.low_bits;
        }
        for (int line = 0; line < kBits; ++line) {
          std::memcpy(lines + (word / kStepParts * kBits + line) * kLineBytes + 4 * row, &packed[line],
                      sizeof(FourWords));
        }
      }
    }
  }
}

// Reverses Interleave for one row.
void Gather(const std::byte* lines, int bits, int words, std::uint8_t* row) {
  for (int word = 0; word < words; ++word) {
    const CodePlace place(bits, word);
    const auto at = [&](std::int64_t line) {
      std::uint32_t value = 0;
      std::memcpy(&value, lines + line * kLineBytes, sizeof(value));
      return value;
    };
    std::uint32_t codes = at(place.line) >> place.shift & place.LowMask();
    if (place.straddles()) codes |= at(place.line + 1) << place.low_bits & place.HighMask();
    std::memcpy(row + sizeof(codes) * word, &codes, sizeof(codes));
  }
}

void StoreScale(float scale, DType type, std::byte* target) {
  if (type == DType::kF32) {
    std::memcpy(target, &scale, sizeof(scale));
    return;
  }
  const std::uint16_t bits = type == DType::kF16 ? ToF16(scale) : ToBF16(scale);
  std::memcpy(target, &bits, sizeof(bits));
}

// Writes the values of codes, without their scale.
void Decode(Encoding encoding, const std::uint8_t* codes, int count, int zero, float* values) {
  if (HasTable(encoding)) {
    const CodeTable& table = TableOf(encoding);
    std::transform(codes, codes + count, values,
                   [&](int code) { return table.unit * static_cast<float>(table.levels[code]); });
  } else if (IsInteger(encoding)) {
    std::transform(codes, codes + count, values, [=](int code) { return static_cast<float>(code - zero); });
  } else {
    constexpr std::array kTypes = {DType::kF32, DType::kF16, DType::kBF16, DType::kF8E4M3};
    Widen(codes, kTypes.at(static_cast<int>(encoding)), count, values);
  }
}

// Returns the factors of a subgroup's scale and of its minimum.
std::pair<float, float> FactorsOf(const CodedRow& row, SubScales type, int subgroup) {
  if (type == SubScales::kNone) return {1, 1};
  const std::uint8_t byte = row.sub_scales[subgroup];
  if (type == SubScales::kE4M3) return {FromF8E4M3(byte), 0};
  if (type == SubScales::kNibbles) return {byte & 15, byte >> 4};
  return {static_cast<std::int8_t>(byte), static_cast<std::int8_t>(row.sub_mins[subgroup])};
}

}  // namespace

void CodedRow::Dequantize(const MatrixLayout& layout, int cols, float* values) const {
  if (!HasScales(layout.encoding)) return Decode(layout.encoding, codes, cols, 0, values);
  const int step = layout.scaled_cols();
  for (int first = 0; first < cols; first += step) {
    const int group = first / layout.group_cols;
    const std::span run(values + first, std::min(step, cols - first));
    Decode(layout.encoding, codes + first, Count(run),
           layout.has_zeros ? zeros[group] : MiddleCode(layout.encoding), run.data());
    const auto [scale_factor, min_factor] = FactorsOf(*this, layout.sub_scales, first / step);
    const float scale = scales[group] * scale_factor;
    const float min = layout.has_mins ? mins[group] * min_factor : 0;
    // A minimum belongs to code 0, and the values above are centred.
    const float middle = layout.has_mins ? static_cast<float>(MiddleCode(layout.encoding)) : 0;
    for (float& value : run) value = (value + middle) * scale + min;
  }
}

void PanelRows::Reset(const MatrixLayout& layout, int rows) {
  layout_ = layout;
  row_bytes_ = std::int64_t{layout.padded_cols()} * CeilDiv(BitsOf(layout.encoding), 8);
  groups_ = layout.groups();
  subgroups_ = groups_ * layout.subgroups_per_group();
  codes_.assign(rows * row_bytes_, std::byte{0});
  for (std::vector<float>* table : {&scales_, &mins_}) table->assign(rows * groups_, 0);
  zeros_.assign(rows * groups_, 0);
  for (std::vector<std::uint8_t>* table : {&sub_scales_, &sub_mins_}) table->assign(rows * subgroups_, 0);
}

CodedRow PanelRows::operator[](int row) {
  return {reinterpret_cast<std::uint8_t*>(codes(row)),
          scales_.data() + row * groups_,
          mins_.data() + row * groups_,
          zeros_.data() + row * groups_,
          sub_scales_.data() + row * subgroups_,
          sub_mins_.data() + row * subgroups_};
}

void PanelRows::PackHeader(int group, std::byte* header) const {
  const int subgroups = layout_.subgroups_per_group();
  const int subgroup_bytes = layout_.subgroup_bytes();
  std::byte* const after_scales = header + layout_.scale_bytes();
  std::byte* const factors = header + layout_.first_subgroup_byte();
  for (int row = 0; row < kPanelRows; ++row) {
    const int index = row * groups_ + group;
    const std::int64_t offset = row * SizeOf(layout_.scale_type);
    StoreScale(scales_[index], layout_.scale_type, header + offset);
    if (layout_.has_mins) StoreScale(mins_[index], layout_.scale_type, after_scales + offset);
    if (layout_.has_zeros) after_scales[row] = std::byte{zeros_[index]};
    for (int i = 0; i < subgroups; ++i) {
      factors[i * subgroup_bytes + row] = std::byte{sub_scales_[index * subgroups + i]};
      if (subgroup_bytes > kPanelRows)
        factors[i * subgroup_bytes + kPanelRows + row] = std::byte{sub_mins_[index * subgroups + i]};
    }
  }
}

void PanelRows::Pack(std::byte* panel) const {
  const auto words = static_cast<int>(row_bytes_ / 4);
  if (groups_ == 0) return Interleave<8>(codes_.data(), row_bytes_, words, panel);
  const auto interleave = WithCodeBits(layout_.encoding, []<int kBits> { return &Interleave<kBits>; });
  const int group_words = layout_.group_cols / 4;
  for (int group = 0; group < groups_; ++group, panel += layout_.group_bytes()) {
    PackHeader(group, panel);
    interleave(codes_.data() + group * layout_.group_cols, row_bytes_,
               std::min(group_words, words - group * group_words), panel + layout_.header_bytes());
  }
}

void UnpackRow(const MatrixLayout& layout, const std::byte* panel, int row, float* values) {
  const bool scaled = HasScales(layout.encoding);
  const int step = scaled ? layout.group_cols : kMaxSubdividedCols / 4;
  const int code_bytes = CeilDiv(BitsOf(layout.encoding), 8);
  std::uint8_t codes[kMaxSubdividedCols];
  std::uint8_t factors[2][kMaxSubdividedCols / 16] = {};
  float scale = 1;
  float min = 0;
  std::uint8_t zero = 0;
  const CodedRow group{codes, &scale, &min, &zero, factors[0], factors[1]};
  for (int first = 0; first < layout.padded_cols(); first += step, panel += layout.code_bytes(step)) {
    if (scaled) {
      const std::byte* own_scale = panel + row * SizeOf(layout.scale_type);
      Widen(own_scale, layout.scale_type, 1, &scale);
      if (layout.has_mins) Widen(own_scale + layout.scale_bytes(), layout.scale_type, 1, &min);
      if (layout.has_zeros) zero = static_cast<std::uint8_t>(panel[layout.scale_bytes() + row]);
      const std::byte* factor = panel + layout.first_subgroup_byte() + row;
      for (int i = 0; i < layout.subgroups_per_group(); ++i) {
        for (int table = 0; table < layout.subgroup_bytes() / kPanelRows; ++table, factor += kPanelRows)
          factors[table][i] = static_cast<std::uint8_t>(*factor);
      }
      panel += layout.header_bytes();
    }
    const int count = std::min(step, layout.padded_cols() - first);
    Gather(panel + 4 * row, std::min(BitsOf(layout.encoding), 8), count * code_bytes / 4, codes);
    group.Dequantize(layout, count, values + first);
  }
}

}  // namespace moiety
