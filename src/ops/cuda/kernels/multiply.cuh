#pragma once

#include <algorithm>

#include "ops/cuda/kernels/groups.cuh"
#include "ops/cuda/kernels/weights.cuh"

// The inner loop of MultiplyFew and MultiplyMany. Its order of summing alone decides an output's bits:
//
// - The columns are cut into kParts parts, at multiples of 128.
// - The tensor cores sum one group of columns, from zero. Their accumulation is less exact than fp32's.
// - The group's sum is scaled, and added to the part's sum.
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

// SumPart for one encoding. Loads kBatch steps of weights before it uses the first, to keep the memory busy.
template <Encoding kEncoding, int kFragments, int kBatch>
MOIETY_DEVICE void SumPartOf(const Task& task, int first_output, int part, int planes,
                             Sums (&sums)[kFragments]) {
  const Staged& x = task.product.x;
  const int steps = task.weights.padded_cols() / kStepCols;
  const int runs = CeilDiv(steps, 4);
  const int end = min(4 * ((part + 1) * runs / kParts), steps);
  const WeightReader<kEncoding> reader(task.weights, first_output + kLaneOutputs * LaneGroup());
  const Range entries = task.tile.entries;
  const int first_row = entries.first - (task.work.shares_inputs ? task.tile.group * task.work.slab.rows
                                                                 : task.work.slab.entries.first);
  const std::uint16_t* data = x.data;
  const int cols = x.cols;
  // Lanes past the tile's end read its last row.
  int starts[kFragments];
  MOIETY_UNROLL
  for (int f = 0; f < kFragments; ++f)
    starts[f] = (first_row + min(f * kFragmentRows + LaneGroup(), entries.count - 1)) * x.planes * cols +
                8 * LaneQuarter();

  Sums group[kFragments];
  MOIETY_NO_UNROLL
  for (int first = 4 * (part * runs / kParts); first < end; first += kBatch) {
    PackedStep<kEncoding> packed[kBatch];
    MOIETY_UNROLL
    for (int i = 0; i < kBatch; ++i) packed[i] = reader.Read(min(first + i, end - 1));
    MOIETY_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int step = first + i;
      if (step >= end) break;
      MOIETY_UNROLL
      for (int weight_plane = PackedStep<kEncoding>::kPlanes - 1; weight_plane >= 0; --weight_plane) {
        uint4 outputs[kLaneOutputs];
        MOIETY_UNROLL
        for (int o = 0; o < kLaneOutputs; ++o) outputs[o] = packed[i].Widen(o, weight_plane);
        // Products of two low-order planes are skipped, since they are below fp32's last bit.
        MOIETY_NO_UNROLL
        for (int plane = min(planes, 3 - weight_plane) - 1; plane >= 0; --plane) {
          MOIETY_UNROLL
          for (int f = 0; f < kFragments; ++f)
            MultiplyAdd(outputs, LoadConstant<uint4>(data + (starts[f] + plane * cols + step * kStepCols)),
                        group[f]);
        }
      }
      if (!reader.EndsGroup(step) && step + 1 < end) continue;
      MOIETY_UNROLL
      for (int o = 0; o < kLaneOutputs; ++o) {
        const float scale = packed[i].Scale(o, reader.scale_type());
        MOIETY_UNROLL
        for (int j = 0; j < 2 * kFragments; ++j) {
          float& sum = sums[j / 2].of[o][j % 2];
          sum = fmaf(group[j / 2].of[o][j % 2], scale, sum);
          group[j / 2].of[o][j % 2] = 0;
        }
      }
    }
  }
}

// Adds one part of the columns to a warp's `sums`. kLines is how many 16-byte loads a lane may have in
// flight.
template <int kLines, bool kHasPlanes, int kFragments>
MOIETY_DEVICE void SumPart(const Task& task, int first_output, int part, Sums (&sums)[kFragments]) {
  if (first_output >= task.weights.rows) return;
  const int planes = kHasPlanes ? InputPlanes(task.weights, task.work.rounds) : 1;
  const auto sum = [&]<Encoding kEncoding>() {
    constexpr int kBatch = std::clamp(kLines / PackedStep<kEncoding>::kLines, 1, kLines / 2);
    SumPartOf<kEncoding, kFragments, kBatch>(task, first_output, part, planes, sums);
  };
  switch (task.weights.encoding) {
    case Encoding::kF32:
      if constexpr (kHasPlanes) sum.template operator()<Encoding::kF32>();
      return;
    case Encoding::kF16:
      return sum.template operator()<Encoding::kF16>();
    case Encoding::kBF16:
      return sum.template operator()<Encoding::kBF16>();
    case Encoding::kFp8:
      return sum.template operator()<Encoding::kFp8>();
    case Encoding::kInt8:
      return sum.template operator()<Encoding::kInt8>();
    case Encoding::kInt4:
      return sum.template operator()<Encoding::kInt4>();
    case Encoding::kFp4:
      return sum.template operator()<Encoding::kFp4>();
    default:
      return;  // The loader refuses the other encodings.
  }
}

}  // namespace moiety::cuda
