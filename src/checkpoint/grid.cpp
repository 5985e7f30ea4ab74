#include "checkpoint/grid.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace moiety {
namespace {

// A read costs about as much as copying this many bytes.
constexpr std::int64_t kBytesPerRead = 2048;

void SplitNibbles(const std::byte* __restrict source, int bytes, std::byte* __restrict target) {
  for (int i = 0; i < bytes; ++i) {
    target[2 * i] = source[i] & std::byte{0x0F};
    target[2 * i + 1] = source[i] >> 4;
  }
}

template <class T>
void GatherEntries(const std::byte* start, std::int64_t stride, int count, std::byte* target) {
  for (std::int64_t i = 0; i < count; ++i) std::memcpy(target + i * sizeof(T), start + i * stride, sizeof(T));
}

}  // namespace

std::pair<std::int64_t, std::int64_t> Grid::ElementsOf(Range some_rows, Range some_cols) const {
  const auto least = [](const Axis& axis, Range range) { return range.first / axis.pack * axis.stride; };
  const auto most = [](const Axis& axis, Range range) {
    return (range.end() - 1) / axis.pack * axis.stride + axis.pack - 1;
  };
  const std::int64_t element_bits = 8 * SizeOf(tensor.dtype);
  return {(first + least(rows, some_rows) + least(cols, some_cols)) * bits / element_bits,
          CeilDiv((first + most(rows, some_rows) + most(cols, some_cols) + 1) * bits, element_bits)};
}

GridReader::GridReader(const Grid& grid, Range rows, Range cols) : grid_(grid), cols_(cols) {
  if (!grid.empty() && !rows_are_runs() && rows.count > 0 && cols.count > 0) Fetch(rows, whole_);
}

void GridReader::Fetch(Range rows, Window& window) const {
  const std::int64_t element_bits = 8 * SizeOf(grid_.tensor.dtype);
  const auto [first, end] = grid_.ElementsOf(rows, cols_);
  // The buffer never shrinks, so that it is not zeroed again.
  window.bytes.resize(std::max<std::size_t>(window.bytes.size(), (end - first) * element_bits / 8));
  window.first_entry = first * element_bits / grid_.bits;
  grid_.tensor.Read(first, end - first, window.bytes.data());
}

void GridReader::Extract(const Window& window, int row, std::byte* target) const {
  const std::int64_t start = grid_.first + grid_.rows.Offset(row) - window.first_entry;
  const auto at = [&](int col) {
    return window.bytes.data() + (start + grid_.cols.Offset(col)) * grid_.bits / 8;
  };
  const auto nibble_shift = [&](int col) { return (start + grid_.cols.Offset(col)) % 2 * 4; };
  const Grid::Axis& axis = grid_.cols;
  const int size = grid_.entry_bytes();

  if (axis.pack == 1 && !rows_are_runs() && axis.stride * grid_.bits % 8 == 0) {
    const auto gather = size == 1   ? GatherEntries<std::uint8_t>
                        : size == 2 ? GatherEntries<std::uint16_t>
                                    : GatherEntries<std::uint32_t>;
    gather(at(cols_.first), axis.stride * grid_.bits / 8, cols_.count, target);
    if (grid_.bits != 4) return;
    const auto shift = nibble_shift(cols_.first);
    for (std::byte& entry : std::span(target, cols_.count)) entry = entry >> shift & std::byte{0x0F};
    return;
  }
  for (int col = cols_.first; col < cols_.end();) {
    int run = std::min(cols_.end() - col, rows_are_runs()    ? cols_.count
                                          : axis.evens_first ? 1
                                                             : axis.pack - col % axis.pack);
    if (grid_.bits != 4) {
      std::memcpy(target, at(col), std::int64_t{run} * size);
    } else if (run == 1 || nibble_shift(col) != 0) {
      run = 1;
      *target = *at(col) >> nibble_shift(col) & std::byte{0x0F};
    } else {
      run -= run % 2;
      SplitNibbles(at(col), run / 2, target);
    }
    col += run;
    target += std::int64_t{run} * size;
  }
}

bool GridReader::LieAsInTarget(std::span<const int> rows, std::int64_t stride) const {
  const auto has_gap = [](int row, int next) { return next != row + 1; };
  return rows_are_runs() && grid_.bits == 8 * SizeOf(grid_.tensor.dtype) && grid_.rows.pack == 1 &&
         grid_.rows.stride == cols_.count && stride == std::int64_t{cols_.count} * grid_.entry_bytes() &&
         rows.front() >= 0 && std::ranges::adjacent_find(rows, has_gap) == rows.end();
}

void GridReader::Read(std::span<const int> rows, std::byte* target, std::int64_t stride) const {
  if (cols_.count == 0) return;
  int least = std::numeric_limits<int>::max();
  int most = -1;
  for (const int row : rows) {
    if (row >= 0) least = std::min(least, row);
    most = std::max(most, row);
  }
  if (most < 0) return;
  if (LieAsInTarget(rows, stride))
    return grid_.tensor.Read(grid_.first + grid_.rows.Offset(least), std::ssize(rows) * cols_.count, target);

  thread_local Window window;
  const std::int64_t spanned = (grid_.rows.Offset(most) - grid_.rows.Offset(least)) * grid_.bits / 8;
  const bool at_once = spanned <= Count(rows) * (std::int64_t{cols_.count} * grid_.bits / 8 + kBytesPerRead);
  if (rows_are_runs() && at_once) Fetch({least, most + 1 - least}, window);
  for (const int row : rows) {
    if (row >= 0 && rows_are_runs() && !at_once) Fetch({row, 1}, window);
    if (row >= 0) Extract(rows_are_runs() ? window : whole_, row, target);
    target += stride;
  }
}

}  // namespace moiety
