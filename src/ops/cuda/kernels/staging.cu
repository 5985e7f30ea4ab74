// The kernels that prepare a GEMM: they stage its inputs and plan its tiles.

#include "ops/cuda/kernels/fragments.cuh"
#include "ops/cuda/kernels/groups.cuh"

namespace moiety::cuda {
namespace {

MOIETY_DEVICE int GroupOf(const Slab& slab, int entry) {
  if (slab.offsets == nullptr) return entry / slab.rows;
  return LastWhere(slab.groups, [&](int group) { return slab.offsets[group] <= entry; });
}

// Stages a slab's inputs. reader(group, entry) returns a function from a column to the entry's value there.
template <class Reader>
MOIETY_DEVICE void Stage(const Staging& staging, const Reader& reader) {
  const Slab& slab = staging.slab;
  const int total = slab.offsets != nullptr ? slab.offsets[slab.groups] : slab.groups * slab.rows;
  const int count = min(slab.entries.count, total - slab.entries.first);
  ForEachChunk(count, 1, staging.out.cols, [&](int row, int, int first) {
    const int group = GroupOf(slab, slab.entries.first + row);
    const Matrix& weights = Of(staging.weights, group);
    const auto read = reader(group, slab.entries.first + row);
    Chunk chunk = ReadChunk(first, weights.cols, [&](int col) {
      const int source = weights.input_order.empty() ? col : weights.input_order.address()[col];
      const float value = source < 0 ? 0.0F : read(source);
      return weights.input_scales.empty() ? value : value * weights.input_scales.address()[col];
    });
    if (staging.rounds && weights.rounding == InputRounding::kFp8) {
      const float scale = chunk.Scale(448);
      MOIETY_UNROLL
      for (float& value : chunk.of) value = WidenE4M3(RoundE4M3(value * (1 / scale))) * scale;
    }
    if (weights.rotated) chunk.Rotate();
    const int planes = InputPlanes(weights, staging.rounds);
    std::uint16_t* target = staging.out.data + row * staging.out.row_bytes() / 2;
    WriteChunk(chunk, first, weights.padded_cols(), [&](int col, float value) {
      float unused = 0;
      for (int plane = 0; plane < planes; ++plane)
        target[plane * staging.out.cols + StagedPlace(col)] = TakePlane(value, unused);
    });
  });
}

MOIETY_DEVICE float Apply(const Activation& activation, float x) {
  if (activation.function == Activation::Function::kGelu) return x * 0.5F * erfcf(x * -0.70710678F);
  // (1 + tanh y) / 2 is sigmoid(2 y).
  const float slope = activation.function == Activation::Function::kSilu
                          ? activation.alpha
                          : fmaf(x * x, 1.59576912F * 0.044715F, 1.59576912F);
  return x / (1 + expf(-slope * x));
}

}  // namespace

MOIETY_KERNEL(StageRows) {
  Stage(args.staging, [&](int group, int entry) {
    const std::byte* row = args.refs == nullptr
                               ? args.source.At(entry % args.staging.slab.rows, group)
                               : args.tensors[args.refs[entry].tensor].At(args.refs[entry].row);
    return [&args, row](int col) { return LoadAny(row, args.source.dtype, args.source.cols, col); };
  });
}

MOIETY_KERNEL(StageActivations) {
  Stage(args.staging, [&](int group, int entry) {
    const int row = entry - args.staging.slab.entries.first;
    const Activation activation = Of(args.activations, group);
    const float* gates = Of(args.gates, group).rows > 0 ? As(args.gate.At(row)) : nullptr;
    const float* ups = As(args.up.At(row));
    return [=](int col) {
      const float up = ups[col];
      if (gates == nullptr) return Apply(activation, up);
      // Unlike fminf, the comparisons keep a NaN.
      const float limit = activation.limit;
      return Apply(activation, gates[col] > limit ? limit : gates[col]) *
             ((fabsf(up) > limit ? copysignf(limit, up) : up) + activation.up_offset);
    };
  });
}

// A group's last few rows go to MultiplyFew, which wastes less on them.
MOIETY_KERNEL(PlanTiles) {
  const Slab& slab = args.slab;
  int few_tiles = 0;
  int many_tiles = 0;
  for (int start = 0; start < slab.groups; start += Threads()) {
    const int group = start + Thread();
    int entry = 0;
    int end = 0;
    if (group < slab.groups) {
      entry = max(slab.offsets[group], slab.entries.first);
      end = max(min(slab.offsets[group + 1], slab.entries.end()), entry);
    }
    const int many = args.allows_many ? CeilDiv(max(end - entry - kFewRows, 0), kManyRows) : 0;
    const int few = CeilDiv(max(end - entry - many * kManyRows, 0), kFewRows);
    const auto cut = [&](Tile* tiles, int count, int rows) {
      for (int i = 0; i < count; ++i, entry += rows) tiles[i] = {group, {entry, min(end - entry, +rows)}};
    };
    cut(args.many + Scan(many, many_tiles), many, kManyRows);
    cut(args.few + Scan(few, few_tiles), few, kFewRows);
  }
  if (Thread() != 0) return;
  args.counts[0] = few_tiles;
  args.counts[1] = many_tiles;
}

}  // namespace moiety::cuda
