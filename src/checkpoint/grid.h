#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/split.h"
#include "checkpoint/checkpoint.h"

namespace moiety {

// A 2-D view of numbers within a tensor, however they are packed or transposed. Entry (r, c) is number
// first + rows.Offset(r) + cols.Offset(c) of the tensor, counted in `bits` from the lowest bit on.
struct Grid {
  // The mapping from an index along one axis to an offset in entries.
  struct Axis {
    std::int64_t stride = 1;   // Entries from one pack to the next.
    int pack = 1;              // How many consecutive indices are stored side by side.
    bool evens_first = false;  // AWQ's order within a pack: the even indices, then the odd ones.

    std::int64_t Offset(int index) const {
      const int place = index % pack;
      return index / pack * stride + (evens_first ? place / 2 + place % 2 * (pack / 2) : place);
    }
  };

  StoredTensor tensor;
  int bits = 0;  // Bits per entry. 0 if the matrix has no such table.
  std::int64_t first = 0;
  Axis rows;
  Axis cols;

  bool empty() const { return bits == 0; }
  int entry_bytes() const { return CeilDiv(bits, 8); }
  // Returns the first and the end of the tensor's elements that hold some rows and columns.
  std::pair<std::int64_t, std::int64_t> ElementsOf(Range some_rows, Range some_cols) const;
};

// A reader of a range of a grid's columns, row by row. Thread-safe.
class GridReader {
 public:
  // If a row's entries are scattered over the file, the constructor fetches the whole range in one read.
  GridReader(const Grid& grid, Range rows, Range cols);

  // Writes row rows[i] to target + i * stride, with at least a byte for each entry. A row of -1 is skipped.
  void Read(std::span<const int> rows, std::byte* target, std::int64_t stride) const;

 private:
  // A contiguous piece of the tensor, read into memory.
  struct Window {
    std::vector<std::byte> bytes;
    std::int64_t first_entry = 0;
  };

  bool rows_are_runs() const { return grid_.cols.stride == 1 && grid_.cols.pack == 1; }
  // Whether the rows follow each other in the file as they will in the target, and so need no copy.
  bool LieAsInTarget(std::span<const int> rows, std::int64_t stride) const;
  void Fetch(Range rows, Window& window) const;
  void Extract(const Window& window, int row, std::byte* target) const;

  const Grid& grid_;
  Range cols_;
  Window whole_;
};

}  // namespace moiety
