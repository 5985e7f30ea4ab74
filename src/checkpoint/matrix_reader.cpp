#include "checkpoint/matrix_reader.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moiety {
namespace {

int GroupOf(const StoredMatrix& matrix, int col) {
  return matrix.group_of_col.empty() ? col / matrix.group_cols : matrix.group_of_col[col];
}

Range Coarsened(Range range, int step) {
  return {range.first / step, range.count == 0 ? 0 : CeilDiv(range.end(), step) - range.first / step};
}

Range GroupsOf(const StoredMatrix& matrix, Range cols) {
  return Coarsened(matrix.group_of_col.empty() ? cols : Range{0, matrix.cols}, matrix.group_cols);
}

// One-byte scales are E8M0 exponents, whatever type the file gives them.
DType ScaleType(const Grid& scales) { return scales.bits == 8 ? DType::kF8E8M0 : scales.tensor.dtype; }

void CheckFinite(std::span<const float> scales, const Grid& source) {
  const auto is_finite = [](float scale) { return std::isfinite(scale); };
  if (!std::ranges::all_of(scales, is_finite)) source.tensor.Reject("holds a scale that is not finite");
}

void ShiftCodes(std::span<std::uint8_t> codes, int shift, Encoding encoding) {
  const int mask = (1 << BitsOf(encoding)) - 1;
  for (std::uint8_t& code : codes) code = static_cast<std::uint8_t>((code + shift) & mask);
}

}  // namespace

ColumnPlan ColumnPlan::For(const StoredMatrix& matrix, Range cols, bool sorted) {
  ColumnPlan plan{cols};
  if (matrix.group_cols >= matrix.cols || cols.count == 0) return plan;
  const bool shuffled = !matrix.group_of_col.empty();
  // With activation order, a range of the stored columns has only a part of each group.
  const int cut = shuffled && !sorted && cols.count < matrix.cols ? kMinGroupCols : cols.first;
  const int common = std::gcd(std::gcd(matrix.group_cols, cut), kMaxGroupCols);
  plan.group_cols = std::max(common, kMinGroupCols);
  if (!shuffled && common >= kMinGroupCols) return plan;

  if (shuffled && sorted) plan.span = {0, matrix.cols};
  std::vector<int> sources(plan.span.count);
  std::iota(sources.begin(), sources.end(), plan.span.first);
  std::ranges::stable_sort(sources, {}, [&](int col) { return GroupOf(matrix, col); });
  int group = -1;
  for (const int col : std::span(sources).subspan(cols.first - plan.span.first, cols.count)) {
    if (std::exchange(group, GroupOf(matrix, col)) != GroupOf(matrix, col)) {
      plan.order.resize(RoundUp(Count(plan.order), plan.group_cols), -1);
    }
    plan.order.push_back(col - plan.span.first);
  }
  return plan;
}

MatrixLayout LayoutAsStored(const StoredMatrix& matrix, const ColumnPlan& plan) {
  const DType scale_type =
      ScaleType(matrix.scales) == DType::kF8E8M0 ? DType::kBF16 : ScaleType(matrix.scales);
  return {matrix.encoding, 0, plan.cols(), plan.group_cols, scale_type, !matrix.zeros.empty()};
}

MatrixReader::MatrixReader(const StoredMatrix& matrix, const ColumnPlan& plan, Range rows)
    : matrix_(matrix),
      plan_(plan),
      layout_(LayoutAsStored(matrix, plan)),
      stored_groups_(GroupsOf(matrix, plan.span)),
      codes_(matrix.codes, rows, plan.span),
      scales_(matrix.scales, Coarsened(rows, matrix.block_rows), stored_groups_),
      zeros_(matrix.zeros, Coarsened(rows, matrix.block_rows), stored_groups_) {
  for (int group = 0; group < layout_.groups(); ++group) {
    group_of_packed_.push_back(GroupOf(matrix, plan.Source(group * plan.group_cols)) - stored_groups_.first);
  }
  if (matrix.smoothing.empty()) return;
  std::vector<float> stored(matrix.cols);
  matrix.smoothing.tensor.ReadWidened(matrix.smoothing.first, matrix.cols, stored.data());
  CheckFinite(stored, matrix.smoothing);
  for (int col = 0; col < plan.cols(); ++col)
    smoothing_.push_back(plan.Source(col) < 0 ? 0 : stored[plan.Source(col)]);
}

void MatrixReader::Read(std::span<const int> rows, PanelRows& panel, int panel_row) const {
  ReadCodes(rows, panel, panel_row);
  if (HasScales(matrix_.encoding)) ReadGroups(rows, panel, panel_row);
}

void MatrixReader::ReadCodes(std::span<const int> rows, PanelRows& panel, int panel_row) const {
  thread_local std::vector<std::byte> unordered;
  if (plan_.order.empty()) {
    codes_.Read(rows, panel.codes(panel_row), panel.codes(1) - panel.codes(0));
  } else {
    unordered.resize(rows.size() * plan_.span.count);
    codes_.Read(rows, unordered.data(), plan_.span.count);
  }
  for (int i = 0; i < Count(rows) && HasScales(matrix_.encoding); ++i) {
    if (rows[i] < 0) continue;
    std::ranges::transform(plan_.order, panel.codes(panel_row + i), [&](int col) {
      return col < 0 ? std::byte{0} : unordered[i * plan_.span.count + col];
    });
    const std::span codes(reinterpret_cast<std::uint8_t*>(panel.codes(panel_row + i)), layout_.cols);
    if (matrix_.code_shift != 0) ShiftCodes(codes, matrix_.code_shift, matrix_.encoding);
    if (matrix_.encoding != Encoding::kFp8) continue;
    // The kernels would read a NaN code as 480.
    std::uint8_t largest = 0;
    for (const std::uint8_t code : codes) largest = std::max<std::uint8_t>(largest, code & 0x7F);
    if (IsNanF8E4M3(largest)) matrix_.codes.tensor.Reject("holds a NaN");
  }
}

void MatrixReader::ReadGroups(std::span<const int> rows, PanelRows& panel, int panel_row) const {
  int blocks[kPanelRows];
  std::ranges::transform(rows, blocks, [&](int row) { return row < 0 ? -1 : row / matrix_.block_rows; });
  const int groups = stored_groups_.count;
  const std::int64_t scale_bytes = groups * matrix_.scales.entry_bytes();
  thread_local std::vector<std::byte> stored;
  thread_local std::vector<float> scales;
  thread_local std::vector<std::uint8_t> zeros;
  stored.resize(kPanelRows * scale_bytes);
  scales.resize(groups);
  zeros.resize(kPanelRows * groups);
  scales_.Read({blocks, rows.size()}, stored.data(), scale_bytes);
  if (layout_.has_zeros) {
    zeros_.Read({blocks, rows.size()}, reinterpret_cast<std::byte*>(zeros.data()), groups);
    ShiftCodes(zeros, matrix_.zero_shift, matrix_.encoding);
  }
  for (int i = 0; i < Count(rows); ++i) {
    if (rows[i] < 0) continue;
    Widen(stored.data() + i * scale_bytes, ScaleType(matrix_.scales), groups, scales.data());
    CheckFinite(scales, matrix_.scales);
    std::ranges::transform(group_of_packed_, panel.scales(panel_row + i),
                           [](int group) { return scales[group]; });
    if (!layout_.has_zeros) continue;
    std::ranges::transform(group_of_packed_, panel.zeros(panel_row + i),
                           [&](int group) { return zeros[i * groups + group]; });
  }
}

void MatrixReader::ReadWidened(std::span<const int> rows, float* values) const {
  thread_local PanelRows panel;
  thread_local std::vector<float> ordered;
  panel.Reset(layout_);
  Read(rows, panel, 0);
  ordered.resize(plan_.order.size());
  for (int i = 0; i < Count(rows); ++i, values += plan_.span.count) {
    float* decoded = plan_.order.empty() ? values : ordered.data();
    if (!HasScales(layout_.encoding)) Decode(layout_.encoding, panel.codes(i), layout_.cols, 1, 0, decoded);
    for (int group = 0; group < layout_.groups(); ++group) {
      const int first = group * layout_.group_cols;
      Decode(layout_.encoding, panel.codes(i) + first, std::min(layout_.group_cols, layout_.cols - first),
             panel.scales(i)[group], layout_.has_zeros ? panel.zeros(i)[group] : MiddleCode(layout_.encoding),
             decoded + first);
    }
    for (int col = 0; col < Count(smoothing_); ++col) decoded[col] *= smoothing_[col];
    for (int col = 0; col < Count(plan_.order); ++col) {
      if (plan_.order[col] >= 0) values[plan_.order[col]] = decoded[col];
    }
  }
}

bool HaveEqualValues(const StoredMatrix& first, const StoredMatrix& second) {
  const ColumnPlan plans[] = {ColumnPlan::For(first, {0, first.cols}),
                              ColumnPlan::For(second, {0, first.cols})};
  const MatrixReader readers[] = {{first, plans[0], {0, first.rows}}, {second, plans[1], {0, first.rows}}};
  std::vector<int> rows;
  std::vector<float> values[2];
  for (int row = 0; row < first.rows && values[0] == values[1]; row += kPanelRows) {
    rows.resize(std::min(kPanelRows, first.rows - row));
    std::iota(rows.begin(), rows.end(), row);
    for (int i = 0; i < 2; ++i) {
      values[i].resize(rows.size() * first.cols);
      readers[i].ReadWidened(rows, values[i].data());
    }
  }
  return values[0] == values[1];
}

}  // namespace moiety
