// Attention over the paged cache.
//
// The context is cut into spans at multiples of 256 positions. Each span gets a softmax of its own, and the
// spans are merged in order. One thread may do that as it goes, or many may compute a span each: the
// arithmetic is the same, so the choice is free to follow the batch and the thread count.

#include <algorithm>

#include "ops/cpu/cpu_device.h"

namespace moiety::cpu {
namespace {

constexpr int kSpanKeys = 256;
constexpr int kBlockKeys = 32;  // Widened to fp32 at a time.
// Queries that share one expansion of the latents, and whose states stay in a thread's scratch.
constexpr int kExpandedQueries = 512;

// Up to 16 queries of one segment that read the same cache head: `group` heads for each token.
class QueryTile {
 public:
  QueryTile(const AttentionSegment& segment, int first_head, int group, int first_query, int window)
      : segment_(&segment),
        first_head_(first_head),
        group_(group),
        first_query_(first_query),
        lanes_(std::min(kTileQueries, segment.rows * group - first_query)),
        window_(window) {}

  const AttentionSegment& segment() const { return *segment_; }
  int cache_head() const { return first_head_ / group_; }
  int lanes() const { return lanes_; }
  int first_key() const { return FirstVisible(0); }
  int end_key() const { return Position(lanes_ - 1) + 1; }
  int first_span() const { return first_key() / kSpanKeys; }
  int end_span() const { return CeilDiv(end_key(), kSpanKeys); }

  Visibility visibility() const {
    Visibility visible{};
    for (int lane = 0; lane < lanes_; ++lane) {
      visible.first[lane] = FirstVisible(lane);
      visible.last[lane] = Position(lane);
    }
    return visible;
  }

  Lanes* Load(Tensor queries, Arena& scratch) const {
    Lanes* packed = scratch.Take<Lanes>(queries.cols()).address();
    std::fill_n(packed, queries.cols(), Lanes{});
    for (int lane = 0; lane < lanes_; ++lane) {
      const float* query = Row(queries, lane);
      for (int col = 0; col < queries.cols(); ++col) packed[col].of[lane] = query[col];
    }
    return packed;
  }

  void Store(const Lanes* state, Tensor out) const {
    for (int lane = 0; lane < lanes_; ++lane) {
      float* result = Row(out, lane);
      const float inverse = 1 / state[kStateSum].of[lane];
      for (int col = 0; col < out.cols(); ++col) result[col] = state[kStateValues + col].of[lane] * inverse;
    }
  }

 private:
  int Token(int lane) const { return (first_query_ + lane) / group_; }
  int Position(int lane) const { return segment_->first_position + Token(lane); }
  int FirstVisible(int lane) const { return window_ == 0 ? 0 : std::max(0, Position(lane) + 1 - window_); }
  float* Row(Tensor tensor, int lane) const {
    return tensor.address<float>(segment_->first_row + Token(lane),
                                 first_head_ + (first_query_ + lane) % group_);
  }

  const AttentionSegment* segment_;
  int first_head_;
  int group_;
  int first_query_;
  int lanes_;
  int window_;
};

Lanes* TakeEmptyState(Arena& scratch, int cols) {
  Lanes* state = scratch.Take<Lanes>(kStateValues + cols).address();
  std::fill_n(state, kStateValues + cols, Lanes{});
  std::ranges::fill(state[kStateMax].of, kNoScore);
  return state;
}

FloatRows TakeRows(Arena& scratch, int rows, int cols) {
  const int stride =
      RoundUp(cols, kPanelRows) + kPanelRows;  // Off the powers of two, which share cache sets.
  return {scratch.Take<float>(rows * stride).address(), stride};
}

// Gives the fp32 rows of `count` positions from `first` on.
using BlockReader = FunctionRef<FloatRows(int first, int count)>;

struct SpanInputs {
  const Lanes* queries;
  BlockReader keys;
  int key_cols;
  BlockReader values;
  int value_cols;
  float scale;
};

void AttendSpan(const AttentionKernels& kernels, const QueryTile& tile, int span, const SpanInputs& in,
                Lanes* state) {
  const int first = std::max(span * kSpanKeys, tile.first_key());
  const int count = std::min((span + 1) * kSpanKeys, tile.end_key()) - first;
  Lanes scores[kSpanKeys];
  for (int key = 0; key < count; key += kBlockKeys) {
    const int keys = std::min(kBlockKeys, count - key);
    kernels.score(in.queries, tile.lanes(), in.keys(first + key, keys), keys, in.key_cols, scores + key);
  }
  kernels.softmax(scores, count, first, tile.visibility(), in.scale, state);
  std::fill_n(state + kStateValues, in.value_cols, Lanes{});
  for (int key = 0; key < count; key += kBlockKeys) {
    const int keys = std::min(kBlockKeys, count - key);
    kernels.weigh(scores + key, tile.lanes(), in.values(first + key, keys), keys, in.value_cols,
                  state + kStateValues);
  }
}

const std::byte* CacheRow(const AttentionArgs& args, const AttentionSegment& segment, int head, int position,
                          int first_col) {
  const std::int64_t page = args.pages.address()[segment.first_page + position / kPageTokens];
  return args.cache.rows.Cols(first_col, 0)
      .address(args.cache.RowOf(page * kPageTokens + position % kPageTokens, head));
}

// One tile's queries against the cache as it is stored.
class PagedTile {
 public:
  PagedTile(const Context& context, const AttentionArgs& args, const QueryTile& tile, Tensor queries,
            Arena& scratch)
      : context_(context),
        args_(args),
        tile_(tile),
        queries_(tile.Load(queries, scratch)),
        block_(TakeRows(scratch, kBlockKeys, args.cache.rows.cols())) {}

  void Attend(int span, Lanes* state) const {
    const KvCache& cache = args_.cache;
    const auto keys = [&](int first, int count) { return Widen(first, count, 0, cache.key_cols); };
    const auto values = [&](int first, int count) {
      return Widen(first, count, cache.value_offset, cache.value_cols);
    };
    AttendSpan(context_.attention, tile_, span,
               {queries_, keys, cache.key_cols, values, cache.value_cols, args_.scale}, state);
  }

 private:
  FloatRows Widen(int first, int count, int first_col, int cols) const {
    for (int i = 0; i < count; ++i) {
      const std::byte* row = CacheRow(args_, tile_.segment(), tile_.cache_head(), first + i, first_col);
      context_.row.widen(row, args_.cache.rows.dtype(), cols, block_[i]);
    }
    return block_;
  }

  const Context& context_;
  const AttentionArgs& args_;
  const QueryTile& tile_;
  const Lanes* queries_;
  FloatRows block_;
};

// For when there are too few tiles to occupy the threads, as in the decoding of one long sequence.
// `ends[t]` counts the spans of the tiles up to and including t.
void AttendSpansInParallel(const Context& context, const AttentionArgs& args,
                           std::span<const QueryTile> tiles, std::span<const int> ends, Lanes* states,
                           Tensor queries, Tensor out) {
  const auto state_of = [&](int index) { return states + std::int64_t{index} * (kStateValues + out.cols()); };
  context.pool.ParallelFor(ends.back(), [&](int index, int thread) {
    const auto t = std::ranges::upper_bound(ends, index) - ends.begin();
    Arena scratch = context.ThreadScratch(thread);
    PagedTile(context, args, tiles[t], queries, scratch)
        .Attend(tiles[t].end_span() - (ends[t] - index), state_of(index));
  });
  context.pool.ParallelFor(Count(tiles), [&](int t, int thread) {
    Arena scratch = context.ThreadScratch(thread);
    Lanes* state = TakeEmptyState(scratch, out.cols());
    for (int index = t == 0 ? 0 : ends[t - 1]; index < ends[t]; ++index) {
      context.attention.merge(state_of(index), out.cols(), state);
    }
    tiles[t].Store(state, out);
  });
}

// One head's keys and values for one span, computed from the cached latents.
class ExpandedSpan {
 public:
  ExpandedSpan(const Context& context, const AttentionArgs& args, const Matrix& to_key,
               const Matrix& to_value, Arena& scratch)
      : context_(context),
        args_(args),
        to_key_(to_key),
        to_value_(to_value),
        rope_cols_(args.cache.key_cols - to_key.cols),
        latents_(context.TakeStaged(scratch, kExpandedKeys, to_key)),
        keys_(TakeRows(scratch, kSpanKeys, to_key.rows + rope_cols_)),
        values_(TakeRows(scratch, kSpanKeys, to_value.rows)) {}

  void Expand(const AttentionSegment& segment, int first_position, int count) {
    first_position_ = first_position;
    const DType dtype = args_.cache.rows.dtype();
    for (int first = 0; first < count; first += kExpandedKeys) {
      const int rows = std::min(kExpandedKeys, count - first);
      const auto cached = [&](int i, int col) {
        return CacheRow(args_, segment, 0, first_position + first + i, col);
      };
      for (int i = 0; i < rows; ++i) {
        context_.row.stage(cached(i, 0), dtype, to_key_.cols, latents_.quantized, latents_.At(i));
      }
      context_.gemm.multiply(latents_, rows, to_key_, 0, to_key_.panels(), {keys_[first], keys_.stride});
      context_.gemm.multiply(latents_, rows, to_value_, 0, to_value_.panels(),
                             {values_[first], values_.stride});
      for (int i = 0; i < rows; ++i) {
        context_.row.widen(cached(i, to_key_.cols), dtype, rope_cols_, keys_[first + i] + to_key_.rows);
      }
    }
  }

  void Attend(const QueryTile& tile, const Lanes* queries, Lanes* state) const {
    const auto keys = [&](int first, int) { return FloatRows{keys_[first - first_position_], keys_.stride}; };
    const auto values = [&](int first, int) {
      return FloatRows{values_[first - first_position_], values_.stride};
    };
    AttendSpan(context_.attention, tile, first_position_ / kSpanKeys,
               {queries, keys, to_key_.rows + rope_cols_, values, to_value_.rows, args_.scale}, state);
  }

 private:
  static constexpr int kExpandedKeys = 48;

  const Context& context_;
  const AttentionArgs& args_;
  const Matrix& to_key_;
  const Matrix& to_value_;
  int rope_cols_;
  StagedRows latents_;
  FloatRows keys_;
  FloatRows values_;
  int first_position_ = 0;
};

std::span<const AttentionSegment> Segments(const AttentionArgs& args) {
  return {args.segments.address(), static_cast<std::size_t>(args.segments.size())};
}

}  // namespace

void CpuDevice::PagedAttention(Tensor queries, const AttentionArgs& args, Tensor out) {
  const int group = queries.heads() / args.cache.heads;
  std::size_t count = 0;
  for (const AttentionSegment& segment : Segments(args)) {
    count += args.cache.heads * CeilDiv(segment.rows * group, kTileQueries);
  }
  Arena shared = context_.SharedScratch();
  const std::span tiles(shared.Take<QueryTile>(count).address(), count);
  const std::span ends(shared.Take<int>(count).address(), count);
  int spans = 0;
  count = 0;
  for (const AttentionSegment& segment : Segments(args)) {
    for (int head = 0; head < queries.heads(); head += group) {
      for (int query = 0; query < segment.rows * group; query += kTileQueries, ++count) {
        tiles[count] = QueryTile(segment, head, group, query, args.window);
        ends[count] = spans += tiles[count].end_span() - tiles[count].first_span();
      }
    }
  }

  const std::int64_t state_lanes = std::int64_t{spans} * (kStateValues + out.cols());
  const bool fits = shared.used() + state_lanes * std::int64_t{sizeof(Lanes)} <= Context::kSharedScratchBytes;
  if (fits && spans > Count(tiles) && Count(tiles) < 4 * (context_.pool.threads() - 1)) {
    return AttendSpansInParallel(context_, args, tiles, ends, shared.Take<Lanes>(state_lanes).address(),
                                 queries, out);
  }
  context_.pool.ParallelFor(Count(tiles), [&](int t, int thread) {
    Arena scratch = context_.ThreadScratch(thread);
    const PagedTile tile(context_, args, tiles[t], queries, scratch);
    Lanes* state = TakeEmptyState(scratch, out.cols());
    Lanes* later = TakeEmptyState(scratch, out.cols());
    for (int span = tiles[t].first_span(); span < tiles[t].end_span(); ++span) {
      tile.Attend(span, later);
      context_.attention.merge(later, out.cols(), state);
    }
    tiles[t].Store(state, out);
  });
}

void CpuDevice::ExpandedAttention(Tensor queries, const AttentionArgs& args, const LatentExpansion& expansion,
                                  Tensor out) {
  // Segments, cut into pieces of at most kExpandedQueries.
  AttentionSegment* pieces = context_.SharedScratch().Take<AttentionSegment>(queries.rows()).address();
  int count = 0;
  for (const AttentionSegment& segment : Segments(args)) {
    for (int first = 0; first < segment.rows; first += kExpandedQueries) {
      pieces[count++] = {segment.first_row + first, std::min(kExpandedQueries, segment.rows - first),
                         segment.first_position + first, segment.first_page};
    }
  }
  context_.pool.ParallelFor(count * queries.heads(), [&](int task, int thread) {
    const AttentionSegment& piece = pieces[task / queries.heads()];
    const int head = task % queries.heads();
    const int tiles = CeilDiv(piece.rows, kTileQueries);
    const auto tile = [&](int t) { return QueryTile(piece, head, 1, t * kTileQueries, args.window); };

    Arena scratch = context_.ThreadScratch(thread);
    ExpandedSpan expanded(context_, args, expansion.keys.address()[head], expansion.values.address()[head],
                          scratch);
    const Lanes* packed[kExpandedQueries / kTileQueries];
    Lanes* states[kExpandedQueries / kTileQueries];
    for (int t = 0; t < tiles; ++t) {
      packed[t] = tile(t).Load(queries, scratch);
      states[t] = TakeEmptyState(scratch, out.cols());
    }
    Lanes* later = TakeEmptyState(scratch, out.cols());
    const int end = piece.first_position + piece.rows;
    for (int span = tile(0).first_span(); span * kSpanKeys < end; ++span) {
      expanded.Expand(piece, span * kSpanKeys, std::min(kSpanKeys, end - span * kSpanKeys));
      for (int t = 0; t < tiles; ++t) {
        if (span < tile(t).first_span() || span >= tile(t).end_span()) continue;
        expanded.Attend(tile(t), packed[t], later);
        context_.attention.merge(later, out.cols(), states[t]);
      }
    }
    for (int t = 0; t < tiles; ++t) tile(t).Store(states[t], out);
  });
}

}  // namespace moiety::cpu
