#include "ops/panel.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <utility>

#include "ops/code_place.h"

namespace moiety {
namespace {

// Unpacks one row's codes from their lines.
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
  codes_.clear();
  ResetTables(layout, rows);
}

void PanelRows::ResetTables(const MatrixLayout& layout, int rows) {
  layout_ = layout;
  row_bytes_ = CodeBytes(layout);
  groups_ = layout.groups();
  subgroups_ = groups_ * layout.subgroups_per_group();
  codes_.resize(std::max(std::ssize(codes_), rows * row_bytes_ + kSlackBytes));
  for (std::vector<float>* table : {&scales_, &mins_}) table->assign(rows * groups_ + kSlackBytes, 0);
  zeros_.assign(rows * groups_ + kSlackBytes, 0);
  for (std::vector<std::uint8_t>* table : {&sub_scales_, &sub_mins_})
    table->assign(rows * subgroups_ + kSlackBytes, 0);
}

CodedRow PanelRows::operator[](int row) {
  return {reinterpret_cast<std::uint8_t*>(codes(row)),
          scales_.data() + row * groups_,
          mins_.data() + row * groups_,
          zeros_.data() + row * groups_,
          sub_scales_.data() + row * subgroups_,
          sub_mins_.data() + row * subgroups_};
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
