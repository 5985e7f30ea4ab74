#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/split.h"
#include "checkpoint/checkpoint.h"

namespace moiety {

// A table of numbers within a tensor, however it is packed or transposed. Entry (r, c) is number
// first + rows.Offset(r) + cols.Offset(c) of the tensor, counted in `bits` from the lowest bit on.
struct Grid {
  struct Axis {
    std::int64_t stride = 1;  // From one pack to the next.
    int pack = 1;             // Neighbours that lie side by side.
    bool evens_first = false;

    std::int64_t Offset(int index) const {
      const int place = index % pack;
      return index / pack * stride + (evens_first ? place / 2 + place % 2 * (pack / 2) : place);
    }
  };

  StoredTensor tensor;
  int bits = 0;  // 0: there is no such table.
  std::int64_t first = 0;
  Axis rows;
  Axis cols;

  bool empty() const { return bits == 0; }
  int entry_bytes() const { return CeilDiv(bits, 8); }
};

// Reads some columns of a grid, row by row. Thread-safe.
class GridReader {
 public:
  // If a row's entries are scattered over the file, it reads all that lies between them at once.
  GridReader(const Grid& grid, Range rows, Range cols);

  // Row rows[i] goes to target + i * stride, with at least a byte for each entry. A row of -1 is left out.
  void Read(std::span<const int> rows, std::byte* target, std::int64_t stride) const;

 private:
  struct Window {
    std::vector<std::byte> bytes;
    std::int64_t first_entry = 0;
  };

  bool rows_are_runs() const { return grid_.cols.stride == 1 && grid_.cols.pack == 1; }
  void Fetch(Range rows, Window& window) const;
  void Extract(const Window& window, int row, std::byte* target) const;

  const Grid& grid_;
  Range cols_;
  Window whole_;
};

}  // namespace moiety
