// Attention over the paged KV cache.
//
// The context is cut into spans at multiples of 256 positions. Each span gets a softmax of its own, and the
// spans are merged in a binary tree that their positions alone fix. A task is any subtree: the arithmetic is
// the same, so the choice is free to follow the batch and the thread count.

#include <algorithm>
#include <atomic>
#include <bit>
#include <utility>

#include "ops/cpu/query_tile.h"

namespace moiety::cpu {
namespace {

// The most queries that share one packing of a span's rows, and the fewest that are worth one.
constexpr int kMostQueries = 128;
constexpr int kFewestQueries = 2;
constexpr int kRegisterTileQueries = 8;

// Bounds the queries that share one expansion of the MLA latents. A thread's scratch holds their states for
// each level of the tree.
constexpr int kExpandedStateFloats = 1 << 18;

// The softmax states of a tile's queries, and how to merge them.
class TileStates {
 public:
  TileStates(const Context& context, const QueryTile& tile, int value_cols)
      : kernels_(context.attention), rows_(tile.count()), value_cols_(value_cols) {}

  std::int64_t floats() const { return std::int64_t{rows_} * StateCols(value_cols_); }
  FloatRows At(float* data) const { return {data, StateCols(value_cols_)}; }
  FloatRows Take(Arena& scratch) const { return At(scratch.Take<float>(floats()).address()); }
  void Merge(FloatRows later, FloatRows states) const { kernels_.merge(later, rows_, value_cols_, states); }

  // Computes the states over some spans. Calls attend(span, states, scratch) for each, in order.
  void Reduce(Range spans, FloatRows states, Arena scratch,
              FunctionRef<void(int, FloatRows, Arena)> attend) const {
    if (spans.count == 1) return attend(spans.first, states, scratch);
    // A node of the tree is an aligned block of a power of two of spans, so the cut is at the highest bit in
    // which the ends differ.
    const int last = spans.end() - 1;
    const int middle = last & -static_cast<int>(std::bit_floor<unsigned>(spans.first ^ last));
    Reduce({spans.first, middle - spans.first}, states, scratch, attend);
    const FloatRows later = Take(scratch);
    Reduce({middle, spans.end() - middle}, later, scratch, attend);
    Merge(later, states);
  }

 private:
  const AttentionKernels& kernels_;
  int rows_;
  int value_cols_;
};

// One attention call as a single parallel loop. With too few tiles to occupy the threads, as in the decode of
// one long sequence, each tile's spans are cut into runs (split-KV). Of two sibling runs, the task that ends
// later merges both, and so on up the tree.
class AttentionLoop {
 public:
  // Computes the states of the tile with this index over a run of spans.
  using AttendRun = FunctionRef<void(int tile, Range spans, FloatRows states, Arena scratch)>;

  AttentionLoop(const Context& context, std::span<const QueryTile> tiles, Tensor out, Arena shared)
      : context_(context), tiles_(tiles), out_(out) {
    std::int64_t spans = 0;
    for (const QueryTile& tile : tiles) spans += tile.spans().count;
    run_spans_ = static_cast<int>(
        std::bit_floor<std::uint64_t>(std::clamp<std::int64_t>(spans / context.enough_tasks(), 1, 1 << 20)));
    if (context.pool.threads() == 1) run_spans_ = 1 << 20;
    shares_ = {shared.Take<Share>(Count(tiles)).address(), tiles.size()};
    const std::int64_t room = context.shared_scratch_bytes() - shared.used();
    while (Arena::Measure([&](Arena& counter) { LayOut(counter); }) > room) run_spans_ *= 2;
    LayOut(shared);
  }

  void Run(int row_bytes, AttendRun attend) const {
    std::int64_t keys = 0;
    for (const QueryTile& tile : tiles_) keys += tile.keys().count;
    for (const Share& share : shares_) std::fill_n(share.arrived.address(), share.arrived.size(), false);
    const int tasks = shares_.empty() ? 0 : shares_.back().tasks_so_far;
    context_.pool.Run({tasks, keys * row_bytes}, [&](int task, int thread) {
      const auto t = std::ranges::upper_bound(shares_, task, {}, &Share::tasks_so_far) - shares_.begin();
      const QueryTile& tile = tiles_[t];
      const Share& share = shares_[t];
      const TileStates states(context_, tile, out_.cols());
      const int run = share.runs.end() - (share.tasks_so_far - task);
      const int first = std::max(run * run_spans_, tile.spans().first);
      Arena scratch = context_.ThreadScratch(thread);
      const FloatRows own = share.runs.count == 1 ? states.Take(scratch) : share.StatesOf(run, states);
      attend(t, {first, std::min((run + 1) * run_spans_, tile.spans().end()) - first}, own, scratch);
      if (share.runs.count == 1) return tile.Store(context_.attention, own, out_, scratch);
      if (share.MergeUpwards(run, states))
        tile.Store(context_.attention, share.StatesOf(share.runs.first, states), out_, scratch);
    });
  }

 private:
  // A tile's tasks, and with several, their results.
  struct Share {
    FloatRows StatesOf(int run, const TileStates& layout) const {
      return layout.At(states + (run - runs.first) * layout.floats());
    }

    // Merges every subtree that `run` completes, into the states of the subtree's first run. Returns whether
    // that was the whole tree. The subtrees must be those of TileStates::Reduce, or the bits would differ.
    bool MergeUpwards(int run, const TileStates& layout) const {
      for (int half = 1;; half *= 2) {
        const int first = run & -2 * half;
        const int middle = first + half;
        if (middle > runs.first && middle < runs.end()) {
          if (!std::atomic_ref(arrived.address()[middle - runs.first]).exchange(true)) return false;
          layout.Merge(StatesOf(middle, layout), StatesOf(std::max(first, runs.first), layout));
        }
        if (first <= runs.first && middle + half >= runs.end()) return true;
      }
    }

    Range runs;  // Counted from position 0.
    int tasks_so_far;
    float* states;
    DeviceSpan<bool> arrived;  // Whether one half of a subtree is done, by the first run of its later half.
  };

  void LayOut(Arena& shared) {
    for (int t = 0, tasks = 0; t < Count(tiles_); ++t) {
      const Range spans = tiles_[t].spans();
      const Range runs{spans.first / run_spans_, CeilDiv(spans.end(), run_spans_) - spans.first / run_spans_};
      const int kept = runs.count == 1 ? 0 : runs.count;
      shares_[t] = {
          runs, tasks += runs.count,
          shared.Take<float>(kept * TileStates(context_, tiles_[t], out_.cols()).floats()).address(),
          shared.Take<bool>(kept)};
    }
  }

  const Context& context_;
  std::span<const QueryTile> tiles_;
  Tensor out_;
  int run_spans_;  // A power of two.
  std::span<Share> shares_;
};

// Cuts each KV head's queries into even tiles of up to `most`. A tile may mix several tokens, except in
// sparse attention, where each token has positions of its own.
std::span<const QueryTile> CutIntoTiles(const AttentionArgs& args, int heads, int group, int most,
                                        Arena& shared) {
  const auto for_each_tile = [&](const auto& body) {
    for (const AttentionSegment& segment : Segments(args)) {
      const int run = args.selection.most > 0 ? group : segment.rows * group;
      const int size = run == 0 ? 1 : RoundUp(CeilDiv(run, CeilDiv(run, most)), kRegisterTileQueries);
      for (int head = 0; head < heads; head += group) {
        for (int query = 0; query < segment.rows * group;) {
          const int count = std::min({size, most, run - query % run});
          body(QueryTile(args, segment, head, group, {query, count}));
          query += count;
        }
      }
    }
  };
  std::size_t count = 0;
  for_each_tile([&](const QueryTile&) { ++count; });
  const std::span tiles(shared.Take<QueryTile>(count).address(), count);
  count = 0;
  for_each_tile([&](const QueryTile& tile) { tiles[count++] = tile; });
  return tiles;
}

// Returns whether attention over this cache multiplies BF16 pairs.
bool TakesPairs(const Context& context, const KvCache& cache) {
  return context.isa >= Isa::kAvx512Bf16 && cache.rows.dtype() == DType::kBF16;
}

FloatRows LoadQueries(const Context& context, const RowFormat& format, const QueryTile& tile, Tensor queries,
                      Arena& scratch) {
  return LoadQueries(context.row, format, tile.count(), scratch, [&](int i) { return tile.Row(queries, i); });
}

// Computes the states of up to kMostQueries over one span. `rows` are those of tile.KeysIn(span).
void AttendSpan(const Context& context, const RowFormat& format, const QueryTile& tile, FloatRows queries,
                int span, const SpanRows& rows, const SpanRows* next_rows, FloatRows states, Arena scratch) {
  if (rows.count == 0) {
    std::fill_n(states.data, tile.count() * states.stride, 0.0F);
    for (int query = 0; query < tile.count(); ++query) states[query][kStateMax] = kNoScore;
    return;
  }
  Range visible[kMostQueries];
  const int first_key = tile.KeysIn(span).first;
  for (int query = 0; query < tile.count(); ++query) {
    const Range keys = tile.Visible(query);
    visible[query] = {keys.first - first_key, std::min(keys.end(), first_key + rows.count) - keys.first};
  }
  context.attention.attend({format, queries, tile.count(), rows, next_rows,
                            scratch.Take<float>(tile.count() * kScoreCols).address()},
                           visible, states);
}

// One head's keys and values for one span, computed from cached MLA latents. A row is a key, then its value.
class ExpandedSpan {
 public:
  ExpandedSpan(const Context& context, const AttentionArgs& args, const Matrix& to_key,
               const Matrix& to_value, Arena& scratch)
      : context_(context), args_(args), to_key_(to_key), to_value_(to_value) {
    const bool in_pairs = TakesPairs(context, args.cache);
    const int key_cols = to_key.rows + args.cache.key_cols - args.cache.value_cols;
    format_ = {
        in_pairs ? DType::kBF16 : DType::kF32, in_pairs, key_cols, {key_cols, to_value.rows}, args.scale};
    latent_ = scratch.Take<float>(args.cache.value_cols).address();
    const int staged_cols = std::max(to_key.padded_cols(), to_value.padded_cols());
    staged_ = scratch.Take<std::byte>(kExpandedKeys * InputForm::MostRowBytes(staged_cols)).address();
    // The strides cover whole strips, and avoid powers of two, whose rows would share cache sets.
    const int stride = RoundUp(key_cols, kStripOutputs) + RoundUp(to_value.rows, kStripOutputs) + kPanelRows;
    products_ = {scratch.Take<float>(kExpandedKeys * stride).address(), stride};
    rows_ = scratch.TakeTensor(format_.dtype, kSpanKeys, RoundUp(format_.value_cols.end(), 64) + 32);
  }

  const RowFormat& format() const { return format_; }

  void Expand(const AttentionSegment& segment, Range positions, const Arena& scratch) {
    first_position_ = positions.first;
    const CacheReader cache(context_, args_, segment, 0);
    const int latent_cols = args_.cache.value_cols;
    const bool stages_once = context_.StagesAlike(to_key_, to_value_);
    for (int first = 0; first < positions.count; first += kExpandedKeys) {
      const int rows = std::min(kExpandedKeys, positions.count - first);
      const auto expand = [&](const Matrix& weights, bool is_staged, int first_col) {
        const Product product = context_.ProductFor(weights);
        const StagedRows staged{staged_, rows, product.form};
        staged.ForEachRow({0, is_staged ? 0 : rows}, [&](int i, StagedRow target) {
          cache.Read(positions.first + first + i, {0, latent_cols}, latent_);
          context_.Stage(latent_, DType::kF32, latent_cols, weights, staged.form, target, scratch);
        });
        context_.Multiply(product, staged, weights, {0, weights.rows},
                          {products_.data + first_col, products_.stride}, nullptr);
      };
      expand(to_key_, false, 0);
      expand(to_value_, stages_once, format_.key_cols);
      for (int i = 0; i < rows; ++i) {
        cache.Read(positions.first + first + i, {latent_cols, format_.key_cols - to_key_.rows},
                   products_[i] + to_key_.rows);
        context_.row.narrow(products_[i], format_.value_cols.end(), rows_.dtype(), rows_.address(first + i));
      }
    }
  }

  void ListRows(Range positions, SpanRows& rows) const {
    for (int i = 0; i < positions.count; ++i)
      rows.at[i] = rows_.address(positions.first - first_position_ + i);
    rows.Close(positions.count);
  }

 private:
  static constexpr int kExpandedKeys = 48;

  const Context& context_;
  const AttentionArgs& args_;
  const Matrix& to_key_;
  const Matrix& to_value_;
  RowFormat format_;
  float* latent_;
  std::byte* staged_;
  FloatRows products_;
  Tensor rows_;
  int first_position_ = 0;
};

}  // namespace

void CpuDevice::PagedAttention(Tensor queries, const AttentionArgs& args, Tensor out) {
  const KvCache& cache = args.cache;
  const bool is_scaled = cache.rows.dtype() == DType::kF8E4M3;
  const RowFormat format{cache.rows.dtype(),
                         TakesPairs(context_, cache),
                         cache.key_cols,
                         {cache.value_offset, cache.value_cols},
                         args.scale * (is_scaled ? cache.key_scale : 1),
                         is_scaled ? cache.ScaleAt(cache.value_offset) : 1};
  const int group = queries.heads() / cache.heads;
  // Large tiles read the cache least often, but a short context has too few spans to give each thread one.
  std::int64_t query_spans = 0;
  for (const AttentionSegment& segment : Segments(args)) {
    const QueryTile last(args, segment, 0, 1, {segment.rows - 1, 1});
    query_spans += std::int64_t{segment.rows} * queries.heads() * last.spans().count;
  }
  // Tiles below a register tile are worth their repeated reads only if every thread then has one.
  const std::uint64_t share = std::min<std::int64_t>(query_spans / context_.pool.threads(), kMostQueries);
  const int most = share < kFewestQueries ? kRegisterTileQueries : static_cast<int>(std::bit_floor(share));

  Arena shared = context_.SharedScratch();
  const std::span tiles = CutIntoTiles(args, queries.heads(), group, most, shared);
  const AttentionLoop loop(context_, tiles, out, shared);
  loop.Run(format.row_bytes(), [&](int t, Range spans, FloatRows states, Arena scratch) {
    const QueryTile& tile = tiles[t];
    const FloatRows loaded = LoadQueries(context_, format, tile, queries, scratch);
    SpanRows rows[2];
    tile.ListRows(context_, spans.first, rows[spans.first % 2]);
    const auto attend = [&](int span, FloatRows of_span, Arena rest) {
      // What follows the run is most likely this thread's next task.
      SpanRows& next = rows[(span + 1) % 2];
      next.Close(0);
      if (span + 1 < tile.spans().end()) {
        tile.ListRows(context_, span + 1, next);
      } else if (t + 1 < Count(tiles)) {
        tiles[t + 1].ListRows(context_, tiles[t + 1].spans().first, next);
      }
      AttendSpan(context_, format, tile, loaded, span, rows[span % 2], &next, of_span, rest);
    };
    TileStates(context_, tile, out.cols()).Reduce(spans, states, scratch, attend);
  });
}

void CpuDevice::ExpandedAttention(Tensor queries, const AttentionArgs& args, const LatentExpansion& expansion,
                                  Tensor out) {
  const int most = std::max(kMostQueries, kExpandedStateFloats / RoundUp(out.cols(), 2 * kAttendedLanes));
  Arena shared = context_.SharedScratch();
  const std::span tiles = CutIntoTiles(args, queries.heads(), /*group=*/1, most, shared);
  const AttentionLoop loop(context_, tiles, out, shared);
  loop.Run(static_cast<int>(args.cache.rows.row_bytes()),
           [&](int t, Range spans, FloatRows states, Arena scratch) {
             const QueryTile& tile = tiles[t];
             const int head = tile.cache_head();
             ExpandedSpan expanded(context_, args, expansion.keys.address()[head],
                                   expansion.values.address()[head], scratch);
             const FloatRows loaded = LoadQueries(context_, expanded.format(), tile, queries, scratch);
             const auto attend = [&](int span, FloatRows of_span, Arena rest) {
               expanded.Expand(tile.segment(), tile.KeysIn(span), rest);
               for (int first = 0; first < tile.count(); first += kMostQueries) {
                 const QueryTile part = tile.Part({first, std::min(kMostQueries, tile.count() - first)});
                 SpanRows rows;
                 expanded.ListRows(part.KeysIn(span), rows);
                 AttendSpan(context_, expanded.format(), part, {loaded[first], loaded.stride}, span, rows,
                            nullptr, {of_span[first], of_span.stride}, rest);
               }
               context_.pool.CountProgress();
             };
             TileStates(context_, tile, out.cols()).Reduce(spans, states, scratch, attend);
           });
}

}  // namespace moiety::cpu
