#include "checkpoint/matrix_reader.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "checkpoint/block_types.h"

namespace moiety {
namespace {

int GroupOf(const StoredMatrix& matrix, int col) {
  return matrix.group_of_col.empty() ? col / matrix.group_cols : matrix.group_of_col[col];
}

// Returns the number of the columns that share this one's scale.
int ScaleOf(const StoredMatrix& matrix, int col) {
  return matrix.subgroup_cols > 0 ? col / matrix.subgroup_cols : GroupOf(matrix, col);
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
  // With no early exit, so that the loop vectorises.
  std::int32_t largest = 0;
  for (const float scale : scales) largest = std::max(largest, std::bit_cast<std::int32_t>(std::abs(scale)));
  if (!std::isfinite(std::bit_cast<float>(largest))) source.tensor.Reject("holds a scale that is not finite");
}

// The kernels would read E4M3's NaN as 480.
void CheckNoNan(std::span<const std::uint8_t> codes, const Grid& source) {
  std::uint8_t largest = 0;
  for (const std::uint8_t code : codes) largest = std::max<std::uint8_t>(largest, code & 0x7F);
  if (IsNanF8E4M3(largest)) source.tensor.Reject("holds a NaN");
}

template <class T>
void Pick(const std::vector<int>& indices, const T* source, T* target) {
  std::ranges::transform(indices, target, [=](int index) { return source[index]; });
}

void ShiftCodes(std::span<std::uint8_t> codes, int shift, Encoding encoding) {
  const int mask = (1 << BitsOf(encoding)) - 1;
  for (std::uint8_t& code : codes) code = static_cast<std::uint8_t>((code + shift) & mask);
}

}  // namespace

ColumnPlan ColumnPlan::For(const StoredMatrix& matrix, Range cols, bool sorted) {
  ColumnPlan plan{cols};
  const bool is_subdivided = matrix.subgroup_cols > 0;
  const bool is_one_group = matrix.group_cols >= matrix.cols && matrix.blocks == nullptr;
  if (is_one_group && !is_subdivided) return plan;
  const bool shuffled = !matrix.group_of_col.empty();
  // With activation order, a range of the stored columns has only a part of each group.
  const int cut = shuffled && !sorted && cols.count < matrix.cols ? kMinGroupCols : cols.first;
  const int common = std::gcd(std::gcd(is_one_group ? 0 : matrix.group_cols, cut),
                              is_subdivided ? kMaxSubdividedCols : kMaxGroupCols);
  plan.group_cols = std::max(common, kMinGroupCols);
  if ((!shuffled && common >= kMinGroupCols) || cols.count == 0) return plan;

  if (shuffled && sorted) plan.span = {0, matrix.cols};
  std::vector<int> sources(plan.span.count);
  std::iota(sources.begin(), sources.end(), plan.span.first);
  std::ranges::stable_sort(sources, {}, [&](int col) { return GroupOf(matrix, col); });
  int group = -1;
  for (const int col : std::span(sources).subspan(cols.first - plan.span.first, cols.count)) {
    if (std::exchange(group, ScaleOf(matrix, col)) != ScaleOf(matrix, col)) {
      plan.order.resize(RoundUp(Count(plan.order), plan.group_cols), -1);
    }
    plan.order.push_back(col - plan.span.first);
  }
  return plan;
}

MatrixLayout LayoutAsStored(const StoredMatrix& matrix, const ColumnPlan& plan) {
  MatrixLayout layout{.encoding = matrix.encoding,
                      .scale_type = ScaleType(matrix.scales),
                      .has_zeros = !matrix.zeros.empty()};
  if (layout.scale_type == DType::kF8E8M0) layout.scale_type = DType::kBF16;
  if (matrix.scales_divide) layout.scale_type = DType::kF32;
  if (!matrix.sub_scales.empty()) {
    layout.sub_scales = SubScales::kE4M3;
    layout.subgroup_cols = matrix.subgroup_cols;
  }
  if (matrix.blocks != nullptr) layout = matrix.blocks->layout;
  layout.group_cols = plan.group_cols;
  return layout.Sized(0, plan.cols());
}

void AppendExtents(const StoredMatrix& matrix, const ColumnPlan& plan, Range rows,
                   std::vector<FileExtent>& extents) {
  const auto append = [&](const Grid& grid, Range some_rows, Range cols) {
    if (grid.empty() || some_rows.count == 0 || cols.count == 0) return;
    const auto [first, end] = grid.ElementsOf(some_rows, cols);
    extents.push_back(grid.tensor.ExtentOf(first, end - first));
  };
  append(matrix.codes, rows, plan.span);
  for (const Grid* grid : {&matrix.scales, &matrix.zeros})
    append(*grid, Coarsened(rows, matrix.block_rows), GroupsOf(matrix, plan.span));
  if (!matrix.sub_scales.empty()) append(matrix.sub_scales, rows, Coarsened(plan.span, matrix.subgroup_cols));
}

MatrixReader::MatrixReader(const StoredMatrix& matrix, const ColumnPlan& plan, Range rows)
    : matrix_(matrix),
      plan_(plan),
      layout_(LayoutAsStored(matrix, plan)),
      stored_groups_(GroupsOf(matrix, plan.span)),
      stored_subgroups_(Coarsened(matrix.blocks != nullptr ? stored_groups_ * matrix.group_cols : plan.span,
                                  layout_.subgroup_cols)),
      codes_(matrix.codes, rows, plan.span),
      scales_(matrix.scales, Coarsened(rows, matrix.block_rows), stored_groups_),
      zeros_(matrix.zeros, Coarsened(rows, matrix.block_rows), stored_groups_),
      sub_scales_(matrix.sub_scales, rows, stored_subgroups_) {
  for (int group = 0; group < layout_.groups(); ++group) {
    group_of_packed_.push_back(GroupOf(matrix, plan.Source(group * plan.group_cols)) - stored_groups_.first);
  }
  for (int col = 0; col < plan.cols() && layout_.has_subgroups(); col += layout_.subgroup_cols) {
    // A subgroup of padding may take any factors, since its inputs are zeros.
    subgroup_of_packed_.push_back(
        plan.Source(col) < 0 ? 0 : ScaleOf(matrix, plan.Source(col)) - stored_subgroups_.first);
  }
  if (matrix.smoothing.empty()) return;
  std::vector<float> stored(matrix.cols);
  matrix.smoothing.tensor.ReadWidened(matrix.smoothing.first, matrix.cols, stored.data());
  CheckFinite(stored, matrix.smoothing);
  for (int col = 0; col < plan.cols(); ++col)
    smoothing_.push_back(plan.Source(col) < 0 ? 0 : stored[plan.Source(col)]);
}

void MatrixReader::Read(std::span<const int> rows, PanelRows& panel, int panel_row) const {
  if (matrix_.blocks != nullptr) return ReadBlocks(rows, panel, panel_row);
  ReadCodes(rows, panel, panel_row);
  if (HasScales(matrix_.encoding)) ReadGroups(rows, panel, panel_row);
  if (layout_.has_subgroups()) ReadSubScales(rows, panel, panel_row);
}

void MatrixReader::ReadBlocks(std::span<const int> rows, PanelRows& panel, int panel_row) const {
  const BlockType& type = *matrix_.blocks;
  const int blocks = stored_groups_.count;
  const int row_blocks = matrix_.cols / type.cols;
  const int skipped_cols = plan_.span.first - stored_groups_.first * type.cols;
  const bool takes_whole_blocks =
      plan_.order.empty() && skipped_cols == 0 && plan_.span.count == blocks * type.cols;
  thread_local std::vector<std::uint8_t> room;
  thread_local PanelRows cut;
  if (!takes_whole_blocks) cut.Reset(type.layout.Sized(1, blocks * type.cols), 1);

  for (int i = 0; i < Count(rows);) {
    // Whole rows that follow each other take one read.
    int count = 1;
    while (blocks == row_blocks && rows[i] >= 0 && i + count < Count(rows) &&
           rows[i + count] == rows[i] + count)
      ++count;
    if (rows[i] < 0) {
      ++i;
      continue;
    }
    const std::uint8_t* stored = matrix_.codes.tensor.ReadBlocks(
        matrix_.codes.first / type.cols + std::int64_t{rows[i]} * row_blocks + stored_groups_.first,
        count * blocks, room);
    // Whole rows follow each other in the panel too, so they are taken apart as one.
    const int at_once = takes_whole_blocks ? count : 1;
    for (int done = 0; done < count; done += at_once, i += at_once) {
      const CodedRow target = panel[panel_row + i];
      const CodedRow whole = takes_whole_blocks ? target : cut[0];
      type.Unpack(stored + done * blocks * type.bytes, at_once * blocks, whole);
      CheckFinite({whole.scales, whole.scales + at_once * blocks}, matrix_.codes);
      if (type.layout.has_mins) CheckFinite({whole.mins, whole.mins + at_once * blocks}, matrix_.codes);
      if (takes_whole_blocks) continue;
      const std::uint8_t* codes = whole.codes + skipped_cols;
      if (plan_.order.empty()) std::copy_n(codes, plan_.span.count, target.codes);
      std::ranges::transform(plan_.order, target.codes, [&](int col) { return col < 0 ? 0 : codes[col]; });
      Pick(group_of_packed_, whole.scales, target.scales);
      Pick(group_of_packed_, whole.mins, target.mins);
      Pick(subgroup_of_packed_, whole.sub_scales, target.sub_scales);
      Pick(subgroup_of_packed_, whole.sub_mins, target.sub_mins);
    }
  }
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
    if (matrix_.encoding == Encoding::kFp8) CheckNoNan(codes, matrix_.codes);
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
    if (matrix_.scales_divide) {
      for (float& scale : scales) scale = 1 / scale;
      CheckFinite(scales, matrix_.scales);
    }
    Pick(group_of_packed_, scales.data(), panel[panel_row + i].scales);
    if (layout_.has_zeros) Pick(group_of_packed_, &zeros[i * groups], panel[panel_row + i].zeros);
  }
}

void MatrixReader::ReadSubScales(std::span<const int> rows, PanelRows& panel, int panel_row) const {
  const int count = stored_subgroups_.count;
  thread_local std::vector<std::uint8_t> stored;
  stored.assign(rows.size() * count, 0);
  sub_scales_.Read(rows, reinterpret_cast<std::byte*>(stored.data()), count);
  CheckNoNan(stored, matrix_.sub_scales);
  for (int i = 0; i < Count(rows); ++i)
    Pick(subgroup_of_packed_, stored.data() + i * count, panel[panel_row + i].sub_scales);
}

void MatrixReader::ReadWidened(std::span<const int> rows, float* values) const {
  thread_local PanelRows panel;
  thread_local std::vector<float> ordered;
  panel.Reset(layout_);
  Read(rows, panel, 0);
  ordered.resize(plan_.order.size());
  for (int i = 0; i < Count(rows); ++i, values += plan_.span.count) {
    float* decoded = plan_.order.empty() ? values : ordered.data();
    panel[i].Dequantize(layout_, layout_.cols, decoded);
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
