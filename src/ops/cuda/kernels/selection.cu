// The kernels that select the positions that sparse attention sees.

#include "ops/cuda/kernels/spans.cuh"

namespace moiety::cuda {

// Index scores keep full fp32 precision, since their last bits can decide which position is selected.
MOIETY_KERNEL(ScoreIndex) {
  const int row = args.first_row + Block();
  const AttentionSegment* segment = SegmentOf(args.keys, row);
  const int keys = segment == nullptr ? 0 : EntriesAt(args.keys, *segment, row);
  if (keys <= args.most) return;
  auto& span = Shared<SpanMemory>();
  const auto weight = [&](int head) {
    return args.weights.data == nullptr ? 1 : As(args.weights.At(row))[head];
  };
  for (int start = static_cast<int>(blockIdx.y) * kSpanKeys; start < keys;
       start += static_cast<int>(gridDim.y) * kSpanKeys) {
    const int count = min(keys - start, +kSpanKeys);
    float* scores = As(args.scores.At(Block())) + start;
    for (int i = Thread(); i < kSpanKeys; i += Threads())
      span.keys[i] = i < count ? KeyRow(args.keys, *segment, 0, start + i) : nullptr;
    for (int first_head = 0; first_head < args.queries.heads; first_head += kTileQueries) {
      const int heads = min(args.queries.heads - first_head, +kTileQueries);
      if (Thread() < kTileQueries)
        span.queries[Thread()] = Thread() < heads ? args.queries.At(row, first_head + Thread()) : nullptr;
      __syncthreads();
      ScoreSpan(span, count, args.keys.rows.dtype, args.queries.cols, /*planes=*/3);
      __syncthreads();
      for (int i = Thread(); i < count; i += Threads()) {
        float score = first_head == 0 ? 0.0F : scores[i];
        for (int head = 0; head < heads; ++head)
          score = fmaf(weight(first_head + head), fmaxf(span.scores[head][i], 0.0F), score);
        scores[i] = score;
      }
    }
  }
}

MOIETY_KERNEL(KeepBest) {
  const int row = args.first_row + Block();
  const AttentionSegment* segment = SegmentOf(args.keys, row);
  if (segment == nullptr) return;
  const int keys = EntriesAt(args.keys, *segment, row);
  std::int32_t* positions = args.positions + std::int64_t{row} * args.most;
  if (keys <= args.most) {
    for (int i = Thread(); i < keys; i += Threads()) positions[i] = i;
    return;
  }
  const float* scores = As(args.scores.At(Block()));
  const Key least = FindThreshold(keys, kKeyBits, args.most, [&](int i) {
    return Weighted{KeyOf(scores[i], i), 1};
  });
  for (int start = 0, kept = 0; start < keys; start += Threads()) {
    const int i = start + Thread();
    const bool keeps = i < keys && KeyOf(scores[i], i) >= least;
    const int place = Scan(keeps ? 1 : 0, kept);
    if (keeps) positions[place] = i;
  }
}

}  // namespace moiety::cuda
