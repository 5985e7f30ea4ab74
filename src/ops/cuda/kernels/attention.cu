#include "ops/cuda/kernels/spans.cuh"

namespace moiety::cuda {
namespace {

// A block's tile of queries, which all read the same keys: some heads of one row, or all query heads of one
// KV head for several rows.
class QueryTile {
 public:
  MOIETY_DEVICE QueryTile(const AttendArgs& args, const AttentionSegment& segment, int row)
      : args_(args), segment_(segment), first_row_(row) {
    const int sharers = args.queries.heads / args.keys.heads;
    const int tiles = CeilDiv(sharers, kTileQueries);
    const int skipped = static_cast<int>(blockIdx.y) % tiles * kTileQueries;
    cache_head_ = static_cast<int>(blockIdx.y) / tiles;
    heads_ = {cache_head_ * sharers + skipped, min(sharers - skipped, +kTileQueries)};
    const int most_rows = args.selected != nullptr ? 1 : max(kTileQueries / sharers, 1);
    const bool is_start = (row - max(segment.first_row, args.state.rows.first)) % most_rows == 0;
    const int end = min(segment.first_row + segment.rows, args.state.rows.end());
    rows_ = is_start ? min(end - row, most_rows) : 0;
  }

  // Returns the number of queries, which is 0 for a block whose row is not the first of a tile.
  MOIETY_DEVICE int queries() const { return rows_ * heads_.count; }
  MOIETY_DEVICE const std::byte* Query(int query) const {
    return args_.queries.At(RowOf(query), HeadOf(query));
  }
  MOIETY_DEVICE float* State(int query) const {
    return args_.state.Of(RowOf(query), HeadOf(query), static_cast<int>(blockIdx.z));
  }

  // Returns the keys that a query sees, numbered by position, or by their place in the selection.
  MOIETY_DEVICE Range KeysOf(int query) const {
    const int group = args_.selected_group;
    int end = EntriesAt(args_.keys, segment_, RowOf(query));
    if (args_.selected != nullptr) end = min(end / group, args_.most_selected) * group + end % group;
    const int first = args_.window > 0 ? max(end - args_.window, 0) : 0;
    return {first, end - first};
  }
  MOIETY_DEVICE const std::byte* Key(int key) const {
    if (args_.selected == nullptr) return KeyRow(args_.keys, segment_, cache_head_, key);
    const int group = args_.selected_group;
    const int complete = EntriesAt(args_.keys, segment_, first_row_) / group;
    const int chosen = key / group < min(complete, args_.most_selected)
                           ? args_.selected[std::int64_t{first_row_} * args_.most_selected + key / group]
                           : complete;
    return KeyRow(args_.keys, segment_, cache_head_, chosen * group + key % group);
  }

 private:
  MOIETY_DEVICE int RowOf(int query) const { return first_row_ + query / heads_.count; }
  MOIETY_DEVICE int HeadOf(int query) const { return heads_.first + query % heads_.count; }

  const AttendArgs& args_;
  AttentionSegment segment_;
  int first_row_;
  int rows_;
  int cache_head_;
  Range heads_;
};

// The online softmax's rescaling factor for each query's accumulated values. It is 0 if there are none yet.
struct Decays {
  float of[kTileQueries];
};

// Turns a span's scores into softmax weights, and updates each query's maximum and sum. A span in which a
// query sees no key leaves its state as it is, to the bit.
MOIETY_DEVICE void Weigh(const AttendArgs& args, const QueryTile& tile, int first_key, SpanMemory& span) {
  for (int query = Warp(); query < kTileQueries; query += Warps()) {
    float* scores = span.scores[query];
    if (query >= tile.queries()) {
      for (int i = Lane(); i < kSpanKeys; i += kWarp) scores[i] = 0;
      continue;
    }
    const Range seen = tile.KeysOf(query);
    const auto sees = [&](int i) { return first_key + i >= seen.first && first_key + i < seen.end(); };
    float* state = tile.State(query);
    const float earlier_largest = state[0];
    const float earlier_sum = state[1];
    float largest = earlier_largest;
    for (int i = Lane(); i < kSpanKeys; i += kWarp) {
      if (sees(i)) largest = fmaxf(largest, scores[i] *= args.score_scale);
    }
    largest = AcrossWarp(largest, Larger());
    float sum = 0;
    for (int i = Lane(); i < kSpanKeys; i += kWarp)
      sum += scores[i] = sees(i) ? expf(scores[i] - largest) : 0.0F;
    sum = AcrossWarp(sum, Plus());
    __syncwarp();
    if (Lane() != 0) continue;
    const float decay = earlier_sum == 0 ? 0.0F : expf(earlier_largest - largest);
    Shared<Decays>().of[query] = decay;
    state[0] = largest;
    state[1] = fmaf(earlier_sum, decay, sum);
  }
}

// Adds a span's weighted values to the state. In this product the value columns are the fragments' "outputs",
// and the keys are their "columns".
MOIETY_DEVICE void AddValues(const AttendArgs& args, const QueryTile& tile, int count,
                             const SpanMemory& span) {
  const int cols = args.state.value_cols;
  const DType dtype = args.keys.rows.dtype;
  for (int start = Warp() * kWarpOutputs; start < cols; start += Warps() * kWarpOutputs) {
    const int own_col = args.value_offset + start + kLaneOutputs * LaneGroup();
    Sums sums[kTileFragments];
    for (int step = 0; step < count; step += kStepCols) {
      Eight values[kLaneOutputs];
      Eight weights[kTileFragments];
      MOIETY_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int key = step + 8 * LaneQuarter() + i;
        float run[kLaneOutputs];
        LoadRun(span.keys[key], dtype, own_col, args.value_offset + cols, run);
        MOIETY_UNROLL
        for (int o = 0; o < kLaneOutputs; ++o) values[o].of[i] = run[o];
        MOIETY_UNROLL
        for (int f = 0; f < kTileFragments; ++f)
          weights[f].of[i] = span.scores[f * kFragmentRows + LaneGroup()][key];
      }
      MultiplyAddWide(values, dtype, weights, args.planes, sums);
    }
    ForEachSum(sums, [&](int query, int col, float sum) {
      if (query >= tile.queries() || start + col >= cols) return;
      float& value = tile.State(query)[2 + start + col];
      const float decay = Shared<Decays>().of[query];
      value = fmaf(decay == 0 ? 0.0F : value, decay, sum);
    });
  }
}

}  // namespace

MOIETY_KERNEL(Attend) {
  const int row = args.state.rows.first + Block();
  const AttentionSegment* segment = SegmentOf(args.keys, row);
  if (segment == nullptr) return;
  const QueryTile tile(args, *segment, row);
  if (tile.queries() == 0) return;
  auto& span = Shared<SpanMemory>();
  if (Thread() < kTileQueries)
    span.queries[Thread()] = Thread() < tile.queries() ? tile.Query(Thread()) : nullptr;
  if (Thread() < tile.queries() && args.keys.first_position == 0) {
    tile.State(Thread())[0] = -Infinity();
    tile.State(Thread())[1] = 0;
  }

  const int first = max(tile.KeysOf(0).first, args.keys.first_position);
  const int end = min(tile.KeysOf(tile.queries() - 1).end(), args.end_position);
  const int ways = args.state.ways;
  const int first_span = first / kSpanKeys;
  const int own_span = first_span + (static_cast<int>(blockIdx.z) + ways - first_span % ways) % ways;
  for (int start = own_span * kSpanKeys; start < end; start += ways * kSpanKeys) {
    // Keys outside the tile's range are left null: their memory may hold any bits, and 0 times NaN is not 0.
    for (int i = Thread(); i < kSpanKeys; i += Threads())
      span.keys[i] = start + i >= first && start + i < end ? tile.Key(start + i) : nullptr;
    __syncthreads();
    const int count = min(end - start, +kSpanKeys);
    ScoreSpan(span, count, args.keys.rows.dtype, args.queries.cols, args.planes);
    __syncthreads();
    Weigh(args, tile, start, span);
    __syncthreads();
    AddValues(args, tile, count, span);
    __syncthreads();
  }
}

MOIETY_KERNEL(MergeWays) {
  const AttentionState& state = args.state;
  ForEachChunk(state.rows.count, state.heads, 1, [&](int index, int head, int lane) {
    const int row = state.rows.first + index;
    if (SegmentOf(args.keys, row) == nullptr) return;
    float* out = As(args.out.At(row, head));
    // An earlier result counts as one key, whose score is its log-sum and whose value is its output.
    const float other = args.resumes            ? As(args.log_sums.At(row))[head]
                        : args.sinks != nullptr ? args.sinks[head]
                                                : -Infinity();
    float largest = other;
    for (int way = 0; way < state.ways; ++way) largest = fmaxf(largest, state.Of(row, head, way)[0]);
    const float others_share = expf(other - largest);
    float total = others_share;
    for (int way = 0; way < state.ways; ++way) {
      const float* own = state.Of(row, head, way);
      total = fmaf(own[1], expf(own[0] - largest), total);
    }
    for (int first = lane; first < state.value_cols; first += kChunkCols) {
      Chunk merged{};
      if (args.resumes)
        merged.Add(ReadChunk(first, state.value_cols, [&](int col) { return out[col]; }), others_share);
      for (int way = 0; way < state.ways; ++way) {
        const float* own = state.Of(row, head, way);
        if (own[1] == 0) continue;
        merged.Add(ReadChunk(first, state.value_cols, [&](int col) { return own[2 + col]; }),
                   expf(own[0] - largest) * args.value_scale);
      }
      WriteChunk(merged, first, state.value_cols, [&](int col, float value) { out[col] = value / total; });
    }
    if (args.log_sums.data == nullptr) return;
    __syncwarp();
    if (lane == 0) As(args.log_sums.At(row))[head] = largest + logf(total);
  });
}

MOIETY_KERNEL(ReadCache) {
  const KeySource& keys = args.keys;
  ForEachValue(args.out.rows, 1, args.out.cols, [&](int row, int, int col) {
    const std::byte* cached = KeyRow(keys, *keys.segments, 0, keys.first_position + row);
    As(args.out.At(row))[col] = Load(cached, keys.rows.dtype, col) * args.scale;
  });
}

}  // namespace moiety::cuda
