#include "ops/cuda/kernels/functions.cuh"
#include "ops/cuda/kernels/rows.h"
#include "ops/cuda/kernels/weights.cuh"

namespace moiety::cuda {

MOIETY_KERNEL(Embed) {
  const Matrix& table = args.table;
  ForEachChunk(args.out.rows, 1, args.out.cols, [&](int row, int, int first) {
    const int token = args.tokens[row] - args.first_token;
    const int cols = token >= 0 && token < table.rows ? table.padded_cols() : 0;
    Chunk chunk = ReadChunk(first, cols, [&](int col) { return WeightAt(table, token, col); });
    if (table.rotated) chunk.Rotate();
    WriteChunk(chunk, first, args.out.cols,
               [&](int col, float value) { As(args.out.At(row))[col] = value * args.scale; });
  });
}

MOIETY_KERNEL(CopyRows) {
  const int cols = args.target.cols;
  const DType dtype = args.target.dtype;
  ForEachChunk(args.target.rows, args.target.heads, cols, [&](int row, int head, int first) {
    const std::byte* source = args.source.At(args.source_rows != nullptr ? args.source_rows[row] : row, head);
    std::byte* target = args.target.At(row, head);
    const Chunk chunk =
        ReadChunk(first, cols, [&](int col) { return LoadAny(source, args.source.dtype, cols, col); });
    if (!IsScaled(dtype))
      return WriteChunk(chunk, first, cols, [&](int col, float value) { Store(value, target, dtype, col); });

    const float scale = chunk.Scale(dtype == DType::kScaledF8 ? 448 : 127);
    const float inverse = 1 / scale;
    if (Lane() == 0) As(target + RoundUp(cols, 4))[first / kScaledCols] = scale;
    WriteChunk(chunk, first, cols, [&](int col, float value) {
      As<std::uint8_t>(target)[col] =
          dtype == DType::kScaledF8 ? RoundE4M3(value * inverse) : __float2int_rn(value * inverse);
    });
  });
}

MOIETY_KERNEL(Clamp) {
  ForEachValue(args.x.rows, 1, args.x.cols, [&](int row, int, int col) {
    float& value = As(args.x.At(row))[col];
    if (fabsf(value) > args.limit) value = copysignf(args.limit, value);
  });
}

MOIETY_KERNEL(GateRows) {
  ForEachValue(args.x.rows, 1, args.x.cols,
               [&](int row, int, int col) { As(args.x.At(row))[col] *= Sigmoid(*As(args.logits.At(row))); });
}

MOIETY_KERNEL(ApplyPointwise) {
  using Function = Pointwise::Function;
  const Pointwise& f = args.f;
  ForEachValue(args.x.rows, args.x.heads, args.x.cols, [&](int row, int head, int col) {
    float value = As(args.inputs.At(row, head))[col] * f.in_scale;
    if (f.function == Function::kSigmoid) value = Sigmoid(value);
    if (f.function == Function::kSilu) value *= Sigmoid(value);
    if (f.function == Function::kTanh) value = tanhf(value);
    value *= f.out_scale;
    float& x = As(args.x.At(row, head))[col];
    x = args.gates ? value * x : value;
  });
}

MOIETY_KERNEL(AddRows) {
  ForEachValue(args.x.rows, 1, args.x.cols, [&](int row, int, int col) {
    float& sum = As(args.sum.At(row))[col];
    sum = fmaf(Load(args.x.At(row), args.x.dtype, col), args.scale, sum);
  });
}

// Each thread keeps to its own columns, so `out` may alias `x` or `delta`.
MOIETY_KERNEL(Normalize) {
  const int row = Block() / args.x.heads;
  const int head = Block() % args.x.heads;
  const int cols = args.x.cols;
  float* x = As(args.x.At(row, head));
  for (int col = Thread(); col < cols && args.delta.data != nullptr; col += Threads())
    x[col] = fmaf(As(args.delta.At(row))[col], args.delta_scale, x[col]);

  float mean = 0;
  if (args.bias != nullptr) {
    for (int col = Thread(); col < cols; col += Threads()) mean += x[col];
    mean = AcrossBlock(mean, Plus()) / static_cast<float>(cols);
  }
  float squares = 0;
  for (int col = Thread(); col < cols; col += Threads())
    squares = fmaf(x[col] - mean, x[col] - mean, squares);
  const float scale = InverseRms(AcrossBlock(squares, Plus()), cols, args.epsilon);
  float* out = As(args.out.At(row, head));
  for (int col = Thread(); col < cols; col += Threads())
    out[col] = (x[col] - mean) * scale * args.gain[col] + (args.bias != nullptr ? args.bias[col] : 0.0F);
}

MOIETY_KERNEL(NormalizeHeads) {
  const int cols = args.x.cols;
  ForEachChunk(args.x.rows, args.x.heads, 1, [&](int row, int head, int first) {
    const float* x = As(args.x.At(row, head));
    float squares = 0;
    for (int col = first; col < cols; col += kWarp) squares = fmaf(x[col], x[col], squares);
    const float scale = InverseRms(AcrossWarp(squares, Plus()), cols, args.epsilon);
    for (int col = first; col < cols; col += kWarp)
      As(args.out.At(row, head))[col] = x[col] * scale * args.gain[col];
  });
}

MOIETY_KERNEL(RopeAngles) {
  const int count = args.angles.cols / 2;
  ForEachValue(args.angles.rows, 1, count, [&](int row, int, int j) {
    // The product is rounded to fp32, as it was when the models were trained.
    const float angle = static_cast<float>(args.positions[row]) * args.frequencies[j];
    As(args.angles.At(row))[j] = args.scale * cosf(angle);
    As(args.angles.At(row))[count + j] = args.scale * sinf(angle);
  });
}

MOIETY_KERNEL(Rope) {
  const int count = args.angles.cols / 2;
  ForEachValue(args.x.rows, args.x.heads, count, [&](int row, int head, int j) {
    const float* angles = As(args.angles.At(row));
    RotatePair(As(args.x.At(row, head)), args.style, count, j, angles[j], angles[count + j]);
  });
}

MOIETY_KERNEL(StoreInCache) {
  ForEachValue(args.x.rows, args.x.heads, args.x.cols, [&](int row, int head, int col) {
    const int slot = args.slots[row];
    std::byte* target =
        args.cache.At(RowInPage(slot % kPageTokens, head)) + slot / kPageTokens * args.page_bytes;
    Store(As(args.x.At(row, head))[col] * args.inverse_scale, target, args.cache.dtype, col);
  });
}

}  // namespace moiety::cuda
