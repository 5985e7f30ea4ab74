#pragma once

#include "base/split.h"
#include "ops/cuda/kernels/rows.h"
#include "ops/routing.h"

// The GEMM kernels. Their work is a list of entries sorted by group, where an entry reads one row and writes
// one, and a group has one matrix. Inputs are first staged: permuted, scaled, rotated and split into planes,
// the BF16 terms that add up to a wider value.

namespace moiety::cuda {

// The tile sizes. MultiplyFew is bound by reading the weights, and MultiplyMany by the tensor cores. The two
// kernels give the same bits.
inline constexpr int kFewRows = 16;
inline constexpr int kFewOutputs = 32;
inline constexpr int kManyRows = 64;
inline constexpr int kManyOutputs = 128;

// The shared memory through which a warp's weights pass. Two blocks of MultiplyFew fit on an A100's SM.
inline constexpr int kWeightRingBytes = 10 << 10;

// A field of each group's descriptor, or one value for all groups.
template <class T>
struct PerGroup {
  T only{};
  const std::byte* first = nullptr;
  int stride = 0;
};

// Returns how many planes a matrix's inputs take. `rounds` is whether the precision lets inputs be rounded.
constexpr int InputPlanes(const Matrix& weights, bool rounds) {
  return rounds && weights.rounding != InputRounding::kNone && weights.encoding != Encoding::kF32 ? 1 : 3;
}

// A range of entries that fits in scratch memory at one time.
struct Slab {
  // Group g has entries [offsets[g], offsets[g + 1]). Without offsets, every group has `rows`.
  const std::int32_t* offsets = nullptr;
  int groups = 1;
  int rows = 0;
  Range entries;  // May reach past the last group's end.
};

// Returns where a column is among staged inputs. Each four go in the order 0, 2, 1, 3, since one mask picks
// bytes 0 and 2 of a word of codes for a BF16 pair.
constexpr int StagedPlace(int col) { return (col & ~3) | (col & 1) << 1 | (col >> 1 & 1); }

// A slab's staged inputs, in BF16, laid out as [entry][plane][StagedPlace(column)].
struct Staged {
  std::uint16_t* data = nullptr;
  int planes = 1;
  int cols = 0;

  constexpr std::int64_t row_bytes() const { return std::int64_t{2} * planes * cols; }
};

// The arguments that both staging kernels share.
struct Staging {
  Slab slab;
  PerGroup<Matrix> weights;
  bool rounds;
  Staged out;
};

// A kernel that gathers and stages input rows. Without `refs`, group g's rows are head g of `source`. With
// `refs`, the rows are in `tensors`, and `source` gives only their type and width.
struct StageRowsArgs {
  static constexpr Kernel kKernel{"StageRows", kRowThreads};
  Staging staging;
  View source;
  const View* tensors = nullptr;
  const RowRef* refs = nullptr;
};

// A kernel that applies an FFN's activation, and stages the result for the down GEMM.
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

// A kernel that cuts a slab with offsets into tiles. Runs as one block.
struct PlanTilesArgs {
  static constexpr Kernel kKernel{"PlanTiles", 256};
  Slab slab;
  bool allows_many;
  Tile* few;
  Tile* many;
  int* counts;  // The numbers of tiles in `few` and in `many`.
};

// The operands of one grouped GEMM.
struct Product {
  PerGroup<Matrix> weights;
  Staged x;
  View out;  // Every column is written, with zeros beyond the matrix's rows.
};

// The arguments of both GEMM kernels: up to two products over one slab. The grid's y picks the product.
struct Multiplication {
  Slab slab;
  bool rounds;
  bool shares_inputs = false;   // Whether all groups read the first group's inputs.
  const Tile* tiles = nullptr;  // For a slab with offsets.
  const int* tile_count = nullptr;
  // The output row of each entry. If null, a slab with offsets writes each entry to its index in the slab,
  // and in a slab without offsets group g writes head g.
  const std::int32_t* targets = nullptr;
  Product products[2];
};

// The GEMM kernel for tiles of up to kFewRows rows.
struct MultiplyFewArgs : Multiplication {
  static constexpr Kernel kKernel{"MultiplyFew", 256, 2, 8 * kWeightRingBytes};
};
// The GEMM kernel for tiles of up to kManyRows rows. Its inputs must have one plane.
struct MultiplyManyArgs : Multiplication {
  static constexpr Kernel kKernel{"MultiplyMany", 128, 2, 97 << 10};
};

}  // namespace moiety::cuda
