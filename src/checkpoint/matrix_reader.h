#pragma once

#include <span>
#include <vector>

#include "checkpoint/stored_matrix.h"
#include "ops/panel.h"

namespace moiety {

// The stored columns that a packed matrix takes, and their order. A packed group lies within one stored
// group, so columns are sorted by group, and padded where a group ends early.
struct ColumnPlan {
  // Plans the range `cols`, which counts the columns in stored order, or, with `sorted`, in order of group.
  static ColumnPlan For(const StoredMatrix& matrix, Range cols, bool sorted = false);

  int cols() const { return order.empty() ? span.count : Count(order); }
  // Returns the stored column of a packed one, or -1 for padding.
  int Source(int col) const {
    return order.empty() ? span.first + col : order[col] < 0 ? -1 : span.first + order[col];
  }
  bool operator==(const ColumnPlan&) const = default;

  Range span;              // A range of stored columns that holds all the chosen ones.
  std::vector<int> order;  // Each packed column's offset in the span. Empty if the span is taken as is.
  int group_cols = kMaxGroupCols;
};

// Returns the packed layout that holds the plan's columns without rounding. Its row count is left at 0.
MatrixLayout LayoutAsStored(const StoredMatrix& matrix, const ColumnPlan& plan);

// Appends the extents of the checkpoint's files that a MatrixReader reads, apart from any smoothing factors.
void AppendExtents(const StoredMatrix& matrix, const ColumnPlan& plan, Range rows,
                   std::vector<FileExtent>& extents);

// A reader of a stored matrix's rows, which refuses values that the kernels cannot take. Thread-safe.
class MatrixReader {
 public:
  // `matrix` and `plan` must outlive the reader. `rows` covers all the rows that will be read.
  MatrixReader(const StoredMatrix& matrix, const ColumnPlan& plan, Range rows);

  // Fills the panel from `panel_row` on, in LayoutAsStored. A row of -1 is left as it is.
  void Read(std::span<const int> rows, PanelRows& panel, int panel_row) const;
  // Dequantises up to 16 rows of the plan's span to fp32, in stored order, with the smoothing applied. A row
  // of -1 gives zeros.
  void ReadWidened(std::span<const int> rows, float* values) const;
  // The smoothing factors, in the plan's column order. Empty if the matrix has none.
  const std::vector<float>& smoothing() const { return smoothing_; }

 private:
  void ReadBlocks(std::span<const int> rows, PanelRows& panel, int panel_row) const;
  void ReadCodes(std::span<const int> rows, PanelRows& panel, int panel_row) const;
  void ReadGroups(std::span<const int> rows, PanelRows& panel, int panel_row) const;
  void ReadSubScales(std::span<const int> rows, PanelRows& panel, int panel_row) const;

  const StoredMatrix& matrix_;
  const ColumnPlan& plan_;
  MatrixLayout layout_;
  Range stored_groups_;
  Range stored_subgroups_;
  // Each packed group's index in `stored_groups_`, and each packed subgroup's in `stored_subgroups_`.
  std::vector<int> group_of_packed_;
  std::vector<int> subgroup_of_packed_;
  GridReader codes_;
  GridReader scales_;
  GridReader zeros_;
  GridReader sub_scales_;
  std::vector<float> smoothing_;
};

// Returns whether two matrices of one shape hold the same weights, whatever their formats.
bool HaveEqualValues(const StoredMatrix& first, const StoredMatrix& second);

}  // namespace moiety
