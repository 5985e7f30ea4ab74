#pragma once

#include "base/split.h"
#include "ops/cuda/kernels/rows.h"
#include "ops/routing.h"

// The kernels of matrix products. Work is a list of entries sorted by group, where an entry reads one row and
// writes one, and a group has one matrix. Inputs are first staged: ordered, scaled, rotated and cut into
// planes.

namespace moiety::cuda {

// MultiplyFew is bound by reading the weights, and MultiplyMany by the tensor cores. Their bits are the same.
inline constexpr int kFewRows = 16;
inline constexpr int kFewOutputs = 32;
inline constexpr int kManyRows = 64;
inline constexpr int kManyOutputs = 128;

// A field of each group's descriptor, or one value for all groups.
template <class T>
struct PerGroup {
  T only{};
  const std::byte* first = nullptr;
  int stride = 0;
};

// `rounds` is whether the precision lets inputs be rounded.
constexpr int InputPlanes(const Matrix& weights, bool rounds) {
  return rounds && weights.rounding != InputRounding::kNone && weights.encoding != Encoding::kF32 ? 1 : 3;
}

// The entries that the scratch memory holds at one time.
struct Slab {
  // Group g has entries [offsets[g], offsets[g + 1]). Without offsets, every group has `rows`.
  const std::int32_t* offsets = nullptr;
  int groups = 1;
  int rows = 0;
  Range entries;  // It may reach past the last one.
};

// By entry of the slab, then by plane, then by column.
struct Staged {
  std::uint16_t* data = nullptr;
  int planes = 1;
  int cols = 0;

  constexpr std::int64_t row_bytes() const { return std::int64_t{2} * planes * cols; }
};

struct Staging {
  Slab slab;
  PerGroup<Matrix> weights;
  bool rounds;
  Staged out;
};

// Without `refs`, group g's rows are head g of `source`. With them, `source` gives only the type and the
// width.
struct StageRowsArgs {
  static constexpr Kernel kKernel{"StageRows", kRowThreads};
  Staging staging;
  View source;
  const View* tensors = nullptr;
  const RowRef* refs = nullptr;
};

// The inputs of an FFN's last product.
struct StageActivationsArgs {
  static constexpr Kernel kKernel{"StageActivations", kRowThreads};
  Staging staging;
  PerGroup<Activation> activations;
  PerGroup<Matrix> gates;
  View gate;
  View up;
};

// Consecutive entries of one group.
struct Tile {
  int group;
  Range entries;
};

// One block. It cuts a slab with offsets into tiles.
struct PlanTilesArgs {
  static constexpr Kernel kKernel{"PlanTiles", 256};
  Slab slab;
  bool allows_many;
  Tile* few;
  Tile* many;
  int* counts;  // Of those two.
};

struct Product {
  PerGroup<Matrix> weights;
  Staged x;
  View out;  // All of its columns are written: with zeros beyond the matrix's rows.
};

// The grid's y picks the product.
struct Multiplication {
  Slab slab;
  bool rounds;
  bool shares_inputs = false;   // All groups read the first one's.
  const Tile* tiles = nullptr;  // For a slab with offsets.
  const int* tile_count = nullptr;
  // By entry, its row of the output. Without them, that is its place in a slab with offsets, and else group g
  // writes head g.
  const std::int32_t* targets = nullptr;
  Product products[2];
};

struct MultiplyFewArgs : Multiplication {
  static constexpr Kernel kKernel{"MultiplyFew", 256, 2};
};
// Only for inputs of one plane.
struct MultiplyManyArgs : Multiplication {
  static constexpr Kernel kKernel{"MultiplyMany", 128, 2};
};

}  // namespace moiety::cuda
