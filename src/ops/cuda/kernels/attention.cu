#include "ops/cuda/kernels/softmax.cuh"

namespace moiety::cuda {
namespace {

// A block's tile of queries: some of those of one segment that read one KV head, row by row.
class QueryTile {
 public:
  // Finds the block's tile among those of `size` queries. A grid has some blocks to spare, which get none.
  MOIETY_DEVICE QueryTile(const AttendArgs& args, int size)
      : args_(args), sharers_(args.queries.heads / args.keys.heads) {
    const AttentionState& state = args.state;
    const AttentionSegment* segments = args.keys.segments;
    int rows = 0;
    if (state.segment_places > 0) {
      const int tiles = Blocks() / args.keys.segment_count;
      const int index = Block() / tiles;
      segment_ = segments[index];
      first_row_ = segment_.first_row;
      first_place_ = index * state.segment_places;
      first_ = (Block() - index * tiles) * size;
      if (segment_.rows <= state.segment_places) rows = segment_.rows;
    } else {
      // The last tiles see the most keys, so they go first.
      const int tile = Blocks() - 1 - Block();
      const auto place = [&](int row) { return min(max(row - state.rows.first, 0), state.rows.count); };
      const auto first_tile = [&](int i) {
        return place(segments[i].first_row) * args.row_queries / size + i;
      };
      const int index = LastWhere(args.keys.segment_count, [&](int i) { return first_tile(i) <= tile; });
      segment_ = segments[index];
      first_place_ = place(segment_.first_row);
      first_row_ = state.rows.first + first_place_;
      first_ = (tile - first_tile(index)) * size;
      if (segment_.rows > state.short_rows && first_ >= 0)
        rows = place(segment_.first_row + segment_.rows) - first_place_;
    }
    count_ = rows == 0 ? 0 : min(rows * args.row_queries - first_, size);
    if (args.selected != nullptr) count_ = min(count_, sharers_ - first_ % args.row_queries);
  }

  // One of the tile's queries.
  struct Query {
    int row;
    int head;
    Range keys;  // Those that it sees, numbered by entry, or by their place in the selection.
  };

  MOIETY_DEVICE int count() const { return count_; }

  // Returns a query of the tile, or the last one if there are too few.
  MOIETY_DEVICE Query At(int index) const {
    const int query = first_ + min(index, count_ - 1);
    const int row = query / args_.row_queries;
    return {first_row_ + row, CacheHead() * sharers_ + query - row * args_.row_queries,
            KeysOf(first_row_ + row)};
  }

  // Returns the keys that any query from `first` to `last` sees.
  static MOIETY_DEVICE Range Union(const Query& first, const Query& last) {
    return {first.keys.first, last.keys.end() - first.keys.first};
  }

  MOIETY_DEVICE int StateOffset(const Query& query) const {
    return args_.state.OffsetOf(first_place_ + query.row - first_row_, query.head,
                                static_cast<int>(blockIdx.z));
  }

  // Returns a key's row in the cache. With a selection, the tile's queries are all of batch row `row`.
  MOIETY_DEVICE const std::byte* Key(int row, int key) const {
    int entry = key;
    if (args_.selected != nullptr) {
      const std::int32_t* chosen = args_.selected + std::int64_t{row} * args_.most_selected;
      const int group = args_.selected_group;
      if (group == 1) {
        entry = chosen[key];
      } else {
        const int complete = EntriesAt(args_.keys, segment_, row) / group;
        const int index = key / group;
        entry += ((index < min(complete, args_.most_selected) ? chosen[index] : complete) - index) * group;
      }
    }
    return KeyRow(args_.keys, segment_, CacheHead(), entry);
  }

 private:
  static MOIETY_DEVICE int CacheHead() { return static_cast<int>(blockIdx.y); }

  MOIETY_DEVICE Range KeysOf(int row) const {
    int end = min(EntriesAt(args_.keys, segment_, row), args_.positions.end()) - args_.positions.first;
    if (args_.selected != nullptr)
      end -= max(end / args_.selected_group - args_.most_selected, 0) * args_.selected_group;
    const int first = args_.window > 0 ? max(end - args_.window, 0) : 0;
    return {first, end - first};
  }

  const AttendArgs& args_;
  int sharers_;  // The query heads of a KV head.
  AttentionSegment segment_;
  // The segment's first row that the launch covers, and its place in the state.
  int first_row_;
  int first_place_;
  int first_;  // The tile's first query, counted from that row's.
  int count_;
};

MOIETY_DEVICE Normalizer& NormalizerOf(const AttentionState& state, int offset) {
  return *reinterpret_cast<Normalizer*>(state.data + offset + state.sums_cols());
}

// Gives every warp of a team the sum of their scores, added in order of slice.
template <class Shape>
MOIETY_DEVICE void SumSlices(int slices, bool is_active, QuerySums<Shape::kKeys>& scores) {
  constexpr int kGroups = Shape::kKeys / 8;
  uint4* shares = As<uint4>(LargeShared<TileMemory<Shape>>().scores) + Lane();
  if (is_active) {
    MOIETY_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      const auto& own = scores.of[i];
      shares[(Warp() * kGroups + i) * kWarp] = {__float_as_uint(own[0][0]), __float_as_uint(own[0][1]),
                                                __float_as_uint(own[1][0]), __float_as_uint(own[1][1])};
    }
  }
  __syncthreads();
  if (!is_active) return;
  scores = {};
  MOIETY_NO_UNROLL
  for (int warp = Warp() & -slices; warp < (Warp() & -slices) + slices; ++warp) {
    MOIETY_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      const uint4 share = shares[(warp * kGroups + i) * kWarp];
      auto& own = scores.of[i];
      own[0][0] += __uint_as_float(share.x), own[0][1] += __uint_as_float(share.y);
      own[1][0] += __uint_as_float(share.z), own[1][1] += __uint_as_float(share.w);
    }
  }
}

template <class Shape>
MOIETY_DEVICE void Attend(const AttendArgs& args) {
  const AttentionState& state = args.state;
  const int slices = Shape::kIsSliced ? args.slices : 1;
  const QueryTile tile(args, Shape::kWarps / slices * kTeamQueries);
  if (tile.count() <= 0) return;
  const QueryTile::Query first_query = tile.At(0);
  const TileOrder<Shape::kKeys> order{QueryTile::Union(first_query, tile.At(tile.count())),
                                      Shape::kWays,
                                      {static_cast<int>(blockIdx.z), state.ways == 1 ? Shape::kWays : 1}};
  const bool goes_on = args.positions.first > 0;
  if (order.First() == kNoTile) {
    if (!goes_on && Thread() < tile.count()) NormalizerOf(state, tile.StateOffset(tile.At(Thread()))) = {};
    return;
  }
  const auto locate = [&](int key) { return tile.Key(first_query.row, key); };
  KeyTiles<Shape, decltype(locate)> tiles(args.parts, args.keys.rows.dtype, order, locate);

  const int slice = Warp() & (slices - 1);
  const int team_first = Shape::kWarps == 1 ? 0 : Warp() / slices * kTeamQueries;
  const bool has_queries = team_first < tile.count();
  const Range team_keys = Shape::kWarps == 1
                              ? order.keys
                              : QueryTile::Union(tile.At(team_first), tile.At(team_first + kTeamQueries - 1));
  const float* halves[2];
  int ends[2];    // Of the keys that they see.
  int stored[2];  // The offsets of their states, or -1 for a half that has no query.
  Normalizer merged[2];
  MOIETY_UNROLL
  for (int half = 0; half < 2; ++half) {
    const QueryTile::Query query = tile.At(team_first + OwnQuery(half));
    halves[half] = As(args.queries.At(query.row, query.head));
    ends[half] = query.keys.end();
    stored[half] = team_first + OwnQuery(half) < tile.count() ? tile.StateOffset(query) : -1;
    if (goes_on && stored[half] >= 0) merged[half] = NormalizerOf(state, stored[half]);
  }
  const WarpQueries<Shape> queries(
      halves, args.queries.cols,
      has_queries ? StepsOfSlice(args.queries.cols, kKeyStepCols, slice, slices) : Range{});
  const Range value_steps = StepsOfSlice(state.value_cols, kValueStepCols, slice, slices);
  const int reach = args.window > 0 ? args.window : 1 << 30;

  // Folds the tile that starts at key `first` into the softmax.
  const auto attend = [&](int first, OnlineSoftmax<Shape>& softmax) {
    const bool is_active = has_queries && first < team_keys.end() && first + Shape::kKeys > team_keys.first;
    const int last_part = args.parts.second.count > 0 ? 1 : 0;
    QuerySums<Shape::kKeys> scores;
    MOIETY_NO_UNROLL
    for (int part = 0; part <= last_part; ++part) {
      const std::byte* rows = tiles.Next();
      if (part == 0 && is_active) queries.Score(rows, tiles.planes(), scores);
      if (part == 0 && slices > 1) SumSlices<Shape>(slices, is_active, scores);
      if (part != last_part || !is_active) continue;
      MOIETY_UNROLL
      for (int half = 0; half < 2; ++half)
        softmax.Weigh(half, {ends[half] - first - reach, reach}, args.score_scale, scores);
      softmax.AddValues(rows + 2 * args.value_offset, tiles.planes(), scores);
    }
  };
  for (int first = order.First(); first != kNoTile;) {
    OnlineSoftmax<Shape> softmax(value_steps);
    const int way = order.WayOf(first);
    for (; first != kNoTile && order.WayOf(first) == way; first = order.After(first)) attend(first, softmax);
    if (!has_queries) continue;
    MOIETY_UNROLL
    for (int half = 0; half < 2; ++half)
      softmax.MergeHalf(half, merged[half], stored[half] >= 0 ? state.data + stored[half] : nullptr);
  }
  MOIETY_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (stored[half] >= 0 && slice == 0 && OwnPair() == 0) NormalizerOf(state, stored[half]) = merged[half];
  }
}

// Returns the batch row whose state is at `place`, or -1 if the launch has none there.
MOIETY_DEVICE int RowAt(const KeySource& keys, const AttentionState& state, int place) {
  if (state.segment_places > 0) {
    const AttentionSegment& segment = keys.segments[place / state.segment_places];
    const int index = place % state.segment_places;
    return segment.rows <= state.segment_places && index < segment.rows ? segment.first_row + index : -1;
  }
  const AttentionSegment* segment = SegmentOf(keys, state.rows.first + place);
  return segment != nullptr && segment->rows > state.short_rows ? state.rows.first + place : -1;
}

MOIETY_DEVICE void MergeChunk(const MergeFactors& factors, Chunk& sums, const Chunk& later) {
  MOIETY_UNROLL
  for (int i = 0; i < kLaneCols; ++i) sums.of[i] = factors(sums.of[i], later.of[i]);
}

}  // namespace

MOIETY_KERNEL(AttendNarrow) { Attend<NarrowTiles>(args); }
MOIETY_KERNEL(AttendInOneWarp) { Attend<OneWarpTiles>(args); }
MOIETY_KERNEL(AttendWide) { Attend<WideTiles>(args); }
MOIETY_KERNEL(AttendExpanded) { Attend<ExpandedTiles>(args); }
MOIETY_KERNEL(AttendExactly) { Attend<ExactTiles>(args); }

MOIETY_KERNEL(MergeWays) {
  // The ways whose loads are in flight together.
  constexpr int kBatch = 8;
  constexpr float kLog2 = 0.693147181F;
  const AttentionState& state = args.state;
  ForEachChunk(args.places, state.heads, state.value_cols, [&](int place, int head, int first) {
    const int row = RowAt(args.keys, state, place);
    if (row < 0) return;
    Normalizer merged;
    Chunk sums{};
    MOIETY_NO_UNROLL
    for (int way = 0; way < state.ways; way += kBatch) {
      const int stored = state.OffsetOf(place, head, way);
      Normalizer normalizers[kBatch];
      Chunk chunks[kBatch];
      MOIETY_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (way + i < state.ways) normalizers[i] = NormalizerOf(state, stored + i * state.way_floats());
      }
      MOIETY_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        chunks[i] = ReadChunk(first, normalizers[i].sum == 0 ? 0 : state.value_cols,
                              [&](int col) { return state.data[stored + i * state.way_floats() + col]; });
      }
      MOIETY_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (normalizers[i].sum != 0) MergeChunk(MergeInto(merged, normalizers[i]), sums, chunks[i]);
      }
    }
    MOIETY_UNROLL
    for (float& sum : sums.of) sum *= args.value_scale;
    float* out = As(args.out.At(row, head));
    if (args.other_logits.data != nullptr) {
      MergeChunk(MergeInto(merged, {As(args.other_logits.At(row))[head] * kLog2OfE, 1}), sums,
                 ReadChunk(first, args.resumes ? state.value_cols : 0, [&](int col) { return out[col]; }));
    }
    const float inverse = 1 / merged.sum;
    WriteChunk(sums, first, state.value_cols, [&](int col, float sum) { out[col] = sum * inverse; });
    if (args.log_sums.data != nullptr && first == 0)
      As(args.log_sums.At(row))[head] = fmaf(merged.largest, kLog2, logf(merged.sum));
  });
}

MOIETY_KERNEL(ReadCache) {
  const KeySource& keys = args.keys;
  ForEachChunk(args.out.rows, 1, args.out.cols, [&](int row, int, int first) {
    const std::byte* cached = KeyRow(keys, *keys.segments, 0, args.first_position + row);
    WriteChunk(ReadChunk(first, args.out.cols, [&](int col) { return Load(cached, keys.rows.dtype, col); }),
               first, args.out.cols,
               [&](int col, float value) { As(args.out.At(row))[col] = value * args.scale; });
  });
}

}  // namespace moiety::cuda
