// The kernels that select the positions that sparse attention sees.

#include "ops/cuda/kernels/scores.cuh"

namespace moiety::cuda {

namespace {

// By pair of heads, their share of each key's score. The padding spreads a warp's stores over the banks.
struct HeadShares {
  float of[IndexTiles::kWarps * kTeamQueries / 2][IndexTiles::kKeys + 8];
};

}  // namespace

// Each warp takes 16 heads. If there are more than the block can take, it reads the keys again.
MOIETY_KERNEL(ScoreIndex) {
  constexpr int kBlockHeads = IndexTiles::kWarps * kTeamQueries;
  const int row = args.first_row + Block();
  const AttentionSegment* segment = SegmentOf(args.keys, row);
  const int keys = segment == nullptr ? 0 : EntriesAt(args.keys, *segment, row);
  const TileOrder<IndexTiles::kKeys> order{
      {0, keys}, static_cast<int>(gridDim.y), {static_cast<int>(blockIdx.y), 1}};
  if (keys <= args.most || order.First() == kNoTile) return;
  const auto locate = [&](int key) { return KeyRow(args.keys, *segment, 0, key); };
  auto& shares = Shared<HeadShares>().of;
  float* out = As(args.scores.At(Block())) + Thread();

  MOIETY_NO_UNROLL
  for (int first_head = 0; first_head < args.queries.heads; first_head += kBlockHeads) {
    KeyTiles<IndexTiles, decltype(locate)> tiles(args.parts, args.keys.rows.dtype, order, locate);
    const int warps = min(CeilDiv(args.queries.heads - first_head, kTeamQueries), +IndexTiles::kWarps);
    const float* halves[2];
    float weights[2];
    MOIETY_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int head = first_head + Warp() * kTeamQueries + OwnQuery(half);
      halves[half] = As(args.queries.At(row, min(head, args.queries.heads - 1)));
      weights[half] = head >= args.queries.heads     ? 0
                      : args.weights.data == nullptr ? 1
                                                     : As(args.weights.At(row))[head];
    }
    const Range steps{0, Warp() < warps ? CeilDiv(args.queries.cols, kKeyStepCols) : 0};
    const WarpQueries<IndexTiles> queries(halves, args.queries.cols, steps);
    for (int first = order.First(); first != kNoTile; first = order.After(first)) {
      QuerySums<IndexTiles::kKeys> dots;
      queries.Score(tiles.Next(), tiles.planes(), dots);
      dots.ForEach(0, [&](int key, float dot) {
        shares[Thread() / 4][key + OwnPair()] =
            fmaf(weights[1], fmaxf(dots.of[key / 8][1][key % 2], 0.0F), weights[0] * fmaxf(dot, 0.0F));
      });
      __syncthreads();
      if (Thread() >= min(keys - first, +IndexTiles::kKeys)) continue;
      float score = first_head == 0 ? 0.0F : out[first];
      MOIETY_NO_UNROLL
      for (int warp = 0; warp < warps; ++warp) {
        MOIETY_UNROLL
        for (int pair = 0; pair < kTeamQueries / 2; ++pair)
          score += shares[warp * kTeamQueries / 2 + pair][Thread()];
      }
      out[first] = score;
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
