#pragma once

#include <algorithm>

#include "ops/cuda/kernels/common_formats.cuh"
#include "ops/cuda/kernels/general_formats.cuh"
#include "ops/cuda/kernels/groups.cuh"

// The main loop of MultiplyFew and MultiplyMany. Its order of summing alone decides an output's bits:
//
// - The matrix's layout and its inputs' planes choose a format, whose stages have 32 or 64 columns.
// - The stages are cut into kParts parts.
// - The tensor cores sum a stage at most, from zero. Their accumulation is less exact than fp32's.
// - That sum is scaled, and added to the part's sum.
// - The parts' sums are added in order, from zero, and then the bias.

namespace moiety::cuda {

inline constexpr int kParts = 8;

// One block's task: a tile of one group's rows, and a range of outputs.
struct Task {
  const Multiplication& work;
  const Product& product;
  const Matrix& weights;
  Tile tile;
  int first_output;

  // Returns where a row's staged inputs start. Rows past the tile's end are its last row.
  MOIETY_DEVICE const std::uint16_t* InputsOf(int row) const {
    const int first = work.shares_inputs ? tile.group * work.slab.rows : work.slab.entries.first;
    const int entry = tile.entries.first + min(row, tile.entries.count - 1);
    return product.x.data + (entry - first) * product.x.row_bytes() / 2;
  }

  // The epilogue: adds the bias to one sum and stores it.
  MOIETY_DEVICE void Finish(int row, int output, float sum) const {
    if (row >= tile.entries.count || output >= product.out.cols) return;
    const Slab& slab = work.slab;
    const int entry = tile.entries.first + row;
    std::byte* target = work.targets != nullptr ? product.out.At(work.targets[entry])
                        : slab.offsets != nullptr
                            ? product.out.At(entry - slab.entries.first)
                            : product.out.At(entry - tile.group * slab.rows, tile.group);
    if (output < weights.rows && !weights.bias.empty()) sum += weights.bias.address()[output];
    Store(output < weights.rows ? sum : 0.0F, target, product.out.dtype, output);
  }
};

// Calls body(task) for each of this block's tasks. Blocks that run at the same time have neighbouring outputs
// of the same rows.
template <int kRows, int kOutputs, class Body>
MOIETY_DEVICE void ForEachTask(const Multiplication& work, const Body& body) {
  const Slab& slab = work.slab;
  const Product& product = work.products[blockIdx.y];
  const int per_group = CeilDiv(slab.rows, kRows);
  const int tiles = work.tiles != nullptr ? *work.tile_count : slab.groups * per_group;
  const int strips = CeilDiv(product.out.cols, kOutputs);
  for (int index = Block(); index < tiles * strips; index += Blocks()) {
    Tile tile;
    if (work.tiles != nullptr) {
      tile = work.tiles[index / strips];
    } else {
      const int group = index / strips / per_group;
      const int row = index / strips % per_group * kRows;
      tile = {group, {group * slab.rows + row, min(slab.rows - row, +kRows)}};
    }
    body(Task{work, product, Of(product.weights, tile.group), tile, index % strips * kOutputs});
  }
}

// Calls body<Format>() with the format that multiplies `weights`, so that no inner loop asks for the
// encoding.
template <class Body>
MOIETY_DEVICE void WithFormat(const Matrix& weights, int planes, const Body& body) {
  const Encoding encoding = weights.encoding;
  const bool is_common = planes == 1 && !weights.has_mins && !weights.has_subgroups() &&
                         (!weights.has_zeros || encoding == Encoding::kInt4);
  const bool has_long_stages = weights.padded_cols() % (2 * kStepCols) == 0 &&
                               (!HasScales(encoding) || weights.group_cols > kStepCols);
  const auto use = [&]<Encoding kEncoding, int kSteps>() {
    if (!is_common || encoding != kEncoding || (kSteps > 1 && !has_long_stages)) return false;
    body.template operator()<CommonFormat<kEncoding, kSteps>>();
    return true;
  };
  const auto use_either = [&]<Encoding kEncoding>() {
    return use.template operator()<kEncoding, 2>() || use.template operator()<kEncoding, 1>();
  };
  if (use.template operator()<Encoding::kBF16, 2>() || use.template operator()<Encoding::kFp8, 2>() ||
      use_either.template operator()<Encoding::kInt8>() || use.template operator()<Encoding::kInt6, 1>() ||
      use.template operator()<Encoding::kInt5, 1>() || use_either.template operator()<Encoding::kInt4>() ||
      use.template operator()<Encoding::kFp4, 1>())
    return;
  if (HasScales(encoding)) return body.template operator()<AnyCodes>();
  body.template operator()<AnyFloats>();
}

// Returns the first stage of a part of the columns, and for kParts the end of the last one.
template <class Format>
MOIETY_DEVICE int FirstStage(const Matrix& weights, int part) {
  return part * (weights.padded_cols() / (Format::kSteps * kStepCols)) / kParts;
}

// A software pipeline over a range of stages. Each has a slot in a ring in shared memory, and while one is
// multiplied, the copies of the next kSlots - 1 are in flight. `Inputs` has:
//
//   kMostSlots;
//   Fetch<kSteps>(stage, slot), which may start copies of its own;
//   Sync(), a barrier among the threads that share any copies;
//   At<kSteps>(stage, slot), which returns the stage's StageInputs.
template <class Format, class Inputs>
class Pipeline {
 public:
  static constexpr int kSlotBytes = 2 * Format::kPanelBytes;
  static constexpr int kSlots = std::min(kWeightRingBytes / kSlotBytes, +Inputs::kMostSlots);
  static_assert(kSlots >= 2);

  // The warp takes 32 outputs from `first_output` on.
  MOIETY_DEVICE Pipeline(const Matrix& weights, int first_output, const Inputs& inputs, WeightRing& ring,
                         int first, int end)
      : format_(weights, first_output),
        inputs_(inputs),
        ring_(ring.bytes + PanelOfLane() * Format::kPanelBytes),
        has_outputs_(first_output < weights.rows),
        stage_(first),
        end_(end) {
    MOIETY_NO_UNROLL
    for (int slot = 0; slot < kSlots - 1; ++slot) Fetch(first + slot, slot);
  }

  // Adds the products of the stages before `end` to `sums`.
  template <int kFragments>
  MOIETY_DEVICE void SumUntil(int end, Sums (&sums)[kFragments]) {
    MOIETY_NO_UNROLL
    for (; stage_ < end; ++stage_) {
      const int slot = free_slot_ == kSlots - 1 ? 0 : free_slot_ + 1;
      const auto inputs = inputs_.template At<Format::kSteps>(stage_, slot);
      WaitForCopies<kSlots - 2>();
      // Past the barrier this stage has arrived, and nobody still reads the slot of the one before.
      inputs_.Sync();
      Fetch(stage_ + kSlots - 1, free_slot_);
      if (has_outputs_) format_.Accumulate(ring_ + slot * kSlotBytes, inputs, sums);
      free_slot_ = slot;
    }
  }

 private:
  MOIETY_DEVICE void Fetch(int stage, int slot) const {
    if (stage < end_) {
      if (has_outputs_) format_.Fetch(stage, ring_ + slot * kSlotBytes);
      inputs_.template Fetch<Format::kSteps>(stage, slot);
    }
    CommitCopies();
  }

  Format format_;
  const Inputs& inputs_;
  std::byte* ring_;
  bool has_outputs_;
  int stage_;
  int end_;
  int free_slot_ = kSlots - 1;
};

}  // namespace moiety::cuda
