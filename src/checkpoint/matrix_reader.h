#pragma once

#include <span>
#include <vector>

#include "checkpoint/stored_matrix.h"
#include "ops/panel.h"

namespace moiety {

// Which stored columns a packed matrix takes, and in what order. A packed group lies within one stored group,
// so columns are sorted by group, and padded where a group ends early.
struct ColumnPlan {
  // Of the columns as they are stored, or, with `sorted`, as they are when sorted by group.
  static ColumnPlan For(const StoredMatrix& matrix, Range cols, bool sorted = false);

  int cols() const { return order.empty() ? span.count : Count(order); }
  // -1 for padding.
  int Source(int col) const {
    return order.empty() ? span.first + col : order[col] < 0 ? -1 : span.first + order[col];
  }
  bool operator==(const ColumnPlan&) const = default;

  Range span;              // Holds all of them.
  std::vector<int> order;  // From the start of the span. Empty if they are the span itself.
  int group_cols = kMaxGroupCols;
};

// The layout that holds such columns exactly. It has no rows yet.
MatrixLayout LayoutAsStored(const StoredMatrix& matrix, const ColumnPlan& plan);

// Reads rows of a stored matrix, and refuses values that the kernels cannot take. Thread-safe.
class MatrixReader {
 public:
  // Both must outlive it. `rows` covers all that will be read.
  MatrixReader(const StoredMatrix& matrix, const ColumnPlan& plan, Range rows);

  // Fills the panel from `panel_row` on, in LayoutAsStored. A row of -1 is left as it is.
  void Read(std::span<const int> rows, PanelRows& panel, int panel_row) const;
  // Up to 16 rows of the plan's span, in stored order, with the smoothing applied. A row of -1 is zeros.
  void ReadWidened(std::span<const int> rows, float* values) const;
  // In the plan's order. Empty if the matrix has none.
  const std::vector<float>& smoothing() const { return smoothing_; }

 private:
  void ReadCodes(std::span<const int> rows, PanelRows& panel, int panel_row) const;
  void ReadGroups(std::span<const int> rows, PanelRows& panel, int panel_row) const;

  const StoredMatrix& matrix_;
  const ColumnPlan& plan_;
  MatrixLayout layout_;
  Range stored_groups_;
  std::vector<int> group_of_packed_;  // From the first of those.
  GridReader codes_;
  GridReader scales_;
  GridReader zeros_;
  std::vector<float> smoothing_;
};

}  // namespace moiety
