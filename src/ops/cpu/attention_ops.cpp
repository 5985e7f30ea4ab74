// Attention over the paged KV cache.
//
// The context is cut into spans at multiples of 256 positions. Each span gets a softmax of its own, and the
// spans are merged in order. One thread may do that as it goes, or many may compute a span each: the
// arithmetic is the same, so the choice is free to follow the batch and the thread count.

#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/cpu/cache_reader.h"

namespace moiety::cpu {
namespace {

// The most queries that share one expansion of the MLA latents. Their softmax states stay in a thread's
// scratch.
constexpr int kExpandedQueries = 512;

FloatRows TakeRows(Arena& scratch, int rows, int cols) {
  // The stride covers whole strips, and avoids powers of two, whose rows would share cache sets.
  const int stride = RoundUp(cols, kStripOutputs) + kPanelRows;
  return {scratch.Take<float>(rows * stride).address(), stride};
}

Lanes* TakeState(Arena& scratch, int cols) { return scratch.Take<Lanes>(kStateValues + cols).address(); }

// A tile of up to 16 queries of one segment that read the same KV head: `group` query heads for each token.
// With sparse attention, keys are numbered by their index in the selection.
class QueryTile {
 public:
  QueryTile(const AttentionArgs& args, const AttentionSegment& segment, int first_head, int group,
            Range queries)
      : args_(&args),
        segment_(&segment),
        first_head_(first_head),
        group_(group),
        first_query_(queries.first),
        lanes_(std::min(kTileQueries, queries.count)) {}

  const AttentionSegment& segment() const { return *segment_; }
  int cache_head() const { return first_head_ / group_; }
  int lanes() const { return lanes_; }
  int first_key() const { return FirstVisible(0); }
  int end_key() const { return LastVisible(lanes_ - 1) + 1; }
  int first_span() const { return first_key() / kSpanKeys; }
  int end_span() const { return CeilDiv(end_key(), kSpanKeys); }

  int EntryOf(int key) const {
    const Selection& selection = args_->selection;
    if (selection.most == 0) return key;
    const std::int32_t* chosen =
        selection.positions.address() + std::int64_t{segment_->first_row + Token(0)} * selection.most;
    if (selection.group == 1) return chosen[key];
    const int complete = Entries(0) / selection.group;
    const int index = key / selection.group;
    return (index < std::min(complete, selection.most) ? chosen[index] : complete) * selection.group +
           key % selection.group;
  }

  // Allocates the softmax state as it is before any key: empty, holding the attention sinks, or holding the
  // result that this call resumes from.
  Lanes* TakeFirstState(Arena& scratch, Tensor out) const {
    Lanes* state = TakeState(scratch, out.cols());
    std::fill_n(state, kStateValues + out.cols(), Lanes{});
    std::ranges::fill(state[kStateMax].of, kNoScore);
    for (int lane = 0; lane < lanes_ && (args_->resumes || !args_->sinks.empty()); ++lane) {
      state[kStateMax].of[lane] = args_->resumes ? LogSum(lane) : args_->sinks.address<float>()[Head(lane)];
      state[kStateSum].of[lane] = 1;
      const float* earlier = Row(out, lane);
      for (int col = 0; col < out.cols() && args_->resumes; ++col)
        state[kStateValues + col].of[lane] = earlier[col];
    }
    return state;
  }

  Visibility visibility() const {
    Visibility visible{};
    for (int lane = 0; lane < lanes_; ++lane) {
      visible.first[lane] = FirstVisible(lane);
      visible.last[lane] = LastVisible(lane);
    }
    return visible;
  }

  const Lanes* Load(Tensor queries, bool in_pairs, Arena& scratch) const {
    Lanes* packed = scratch.Take<Lanes>(queries.cols()).address();
    LoadInto(queries, in_pairs, packed);
    return packed;
  }

  void LoadInto(Tensor queries, bool in_pairs, Lanes* packed) const {
    const int words = in_pairs ? queries.cols() / 2 : queries.cols();
    std::fill_n(packed, words, Lanes{});
    for (int lane = 0; lane < lanes_; ++lane) {
      const float* query = Row(queries, lane);
      for (int i = 0; i < words; ++i) {
        packed[i].of[lane] =
            in_pairs
                ? std::bit_cast<float>(ToBF16(query[2 * i]) | std::uint32_t{ToBF16(query[2 * i + 1])} << 16)
                : query[i];
      }
    }
  }

  void Store(const Lanes* state, Tensor out) const {
    for (int lane = 0; lane < lanes_; ++lane) {
      float* result = Row(out, lane);
      const float inverse = 1 / state[kStateSum].of[lane];
      for (int col = 0; col < out.cols(); ++col) result[col] = state[kStateValues + col].of[lane] * inverse;
      if (!args_->log_sums.empty())
        LogSum(lane) = state[kStateMax].of[lane] + std::log(state[kStateSum].of[lane]);
    }
  }

 private:
  int Token(int lane) const { return (first_query_ + lane) / group_; }
  int Head(int lane) const { return first_head_ + (first_query_ + lane) % group_; }
  // Returns how many of the cache's entries are complete at the lane's position.
  int Entries(int lane) const { return (segment_->first_position + Token(lane) + 1) / args_->cache.ratio; }
  int LastVisible(int lane) const {
    const auto& [chosen, most, group] = args_->selection;
    const int entries = Entries(lane);
    return (most > 0 ? std::min(entries / group, most) * group + entries % group : entries) - 1;
  }
  int FirstVisible(int lane) const {
    return args_->window == 0 ? 0 : std::max(0, LastVisible(lane) + 1 - args_->window);
  }
  float* Row(Tensor tensor, int lane) const {
    return tensor.address<float>(segment_->first_row + Token(lane), Head(lane));
  }
  float& LogSum(int lane) const {
    return args_->log_sums.address<float>(segment_->first_row + Token(lane))[Head(lane)];
  }

  const AttentionArgs* args_;
  const AttentionSegment* segment_;
  int first_head_;
  int group_;
  int first_query_;
  int lanes_;
};

// Returns whether attention over this cache, with keys of this width, multiplies BF16 pairs.
bool TakesPairs(const Context& context, const KvCache& cache, int key_cols) {
  return context.isa == Isa::kAvx512Bf16 && cache.rows.dtype() == DType::kBF16 && key_cols % 2 == 0;
}

// Returns the keys of a span that a tile may see. The range starts at an even key, so that BF16 pairs do not
// depend on the tile.
Range KeysOf(const QueryTile& tile, int span) {
  const int first = std::max(span * kSpanKeys, tile.first_key() / 2 * 2);
  return {first, std::min((span + 1) * kSpanKeys, tile.end_key()) - first};
}

// The inputs of one tile's attention over one span.
struct SpanInputs {
  const Lanes* queries;
  int first_key;
  KeyRows keys;
  KeyRows values;
  float scale;
  int fetched_bytes = 0;  // How much of each row to prefetch; 0 if the rows were just computed.
};

void AttendSpan(const AttentionKernels& kernels, const QueryTile& tile, const SpanInputs& in, Lanes* state) {
  Lanes scores[kSpanKeys];
  kernels.score(in.queries, tile.lanes(), in.keys, in.fetched_bytes, scores);
  kernels.softmax(scores, Count(in.keys.rows), in.first_key, tile.visibility(), in.scale, state);
  kernels.weigh(scores, tile.lanes(), in.values, state + kStateValues);
}

// Computes a tile's attention over one span, reading the KV cache as it is stored.
void AttendCachedSpan(const Context& context, const AttentionArgs& args, const QueryTile& tile,
                      const Lanes* queries, int span, Lanes* state) {
  const KvCache& cache = args.cache;
  const CacheReader reader(context, args, tile.segment(), tile.cache_head());
  const Range keys = KeysOf(tile, span);
  const std::byte* rows[kSpanKeys];
  for (int i = 0; i < keys.count; ++i) rows[i] = reader.Row(tile.EntryOf(keys.first + i));
  const auto part = [&](Range cols) {
    return KeyRows{std::span(rows, keys.count), cols, cache.rows.dtype(), cache.ScaleAt(cols.first),
                   TakesPairs(context, cache, cache.key_cols)};
  };
  const int used_cols = std::max(cache.key_cols, cache.value_offset + cache.value_cols);
  AttendSpan(context.attention, tile,
             {queries, keys.first, part({0, cache.key_cols}), part({cache.value_offset, cache.value_cols}),
              args.scale, static_cast<int>(used_cols * SizeOf(cache.rows.dtype()))},
             state);
}

// Computes attention with a task for each span (split-KV), for when there are too few tiles to occupy the
// threads, as in the decode of one long sequence. `ends[t]` counts the spans of the tiles up to and including
// t. `states` has room for the state of each span, and then for the tiles' queries.
void AttendSpansInParallel(const Context& context, const AttentionArgs& args,
                           std::span<const QueryTile> tiles, std::span<const int> ends, Lanes* states,
                           Tensor queries, Tensor out) {
  const auto state_of = [&](int index) { return states + std::int64_t{index} * (kStateValues + out.cols()); };
  const auto queries_of = [&](std::int64_t t) { return state_of(ends.back()) + t * queries.cols(); };
  context.pool.ParallelFor(Count(tiles), [&](int t, int) {
    tiles[t].LoadInto(queries, TakesPairs(context, args.cache, queries.cols()), queries_of(t));
  });
  context.pool.ParallelFor(ends.back(), [&](int index, int) {
    const auto t = std::ranges::upper_bound(ends, index) - ends.begin();
    AttendCachedSpan(context, args, tiles[t], queries_of(t), tiles[t].end_span() - (ends[t] - index),
                     state_of(index));
  });
  context.pool.ParallelFor(Count(tiles), [&](int t, int thread) {
    Arena scratch = context.ThreadScratch(thread);
    Lanes* state = tiles[t].TakeFirstState(scratch, out);
    for (int index = t == 0 ? 0 : ends[t - 1]; index < ends[t]; ++index) {
      context.attention.merge(state_of(index), out.cols(), state);
    }
    tiles[t].Store(state, out);
  });
}

// One head's keys and values for one span, computed from cached MLA latents. A row is a key, then its value.
class ExpandedSpan {
 public:
  ExpandedSpan(const Context& context, const AttentionArgs& args, const Matrix& to_key,
               const Matrix& to_value, Arena& scratch)
      : context_(context),
        args_(args),
        to_key_(to_key),
        to_value_(to_value),
        key_cols_(to_key.rows + args.cache.key_cols - args.cache.value_cols),
        in_pairs_(TakesPairs(context, args.cache, key_cols_)),
        latent_(scratch.Take<float>(args.cache.value_cols).address()),
        staged_(scratch
                    .Take<std::byte>(kExpandedKeys * InputForm::MostRowBytes(std::max(
                                                         to_key.padded_cols(), to_value.padded_cols())))
                    .address()),
        products_(TakeRows(scratch, kExpandedKeys, key_cols_ + RoundUp(to_value.rows, kStripOutputs))),
        rows_(scratch.TakeTensor(in_pairs_ ? DType::kBF16 : DType::kF32, kSpanKeys,
                                 RoundUp(key_cols_ + to_value.rows, 64) + 32)) {
    for (int i = 0; i < kSpanKeys; ++i) addresses_[i] = rows_.address(i);
  }

  bool in_pairs() const { return in_pairs_; }

  void Expand(const AttentionSegment& segment, int first_position, int count, const Arena& scratch) {
    first_position_ = first_position;
    const CacheReader cache(context_, args_, segment, 0);
    const int latent_cols = args_.cache.value_cols;
    const bool stages_once = context_.StagesAlike(to_key_, to_value_);
    for (int first = 0; first < count; first += kExpandedKeys) {
      const int rows = std::min(kExpandedKeys, count - first);
      const auto expand = [&](const Matrix& weights, bool is_staged, int first_col) {
        const Product product = context_.ProductFor(weights);
        const StagedRows staged{staged_, rows, product.form};
        staged.ForEachRow({0, is_staged ? 0 : rows}, [&](int i, StagedRow target) {
          cache.Read(first_position + first + i, {0, latent_cols}, latent_);
          context_.Stage(latent_, DType::kF32, latent_cols, weights, staged.form, target, scratch);
        });
        context_.Multiply(product, staged, weights, {0, weights.rows},
                          {products_.data + first_col, products_.stride});
      };
      expand(to_key_, false, 0);
      expand(to_value_, stages_once, key_cols_);
      for (int i = 0; i < rows; ++i) {
        cache.Read(first_position + first + i, {latent_cols, key_cols_ - to_key_.rows},
                   products_[i] + to_key_.rows);
        context_.row.narrow(products_[i], key_cols_ + to_value_.rows, rows_.dtype(),
                            rows_.address(first + i));
      }
    }
  }

  void Attend(const QueryTile& tile, const Lanes* queries, Lanes* state) const {
    const Range keys = KeysOf(tile, first_position_ / kSpanKeys);
    const auto part = [&](Range cols) {
      return KeyRows{std::span(addresses_).subspan(keys.first - first_position_, keys.count), cols,
                     rows_.dtype(), 1, in_pairs_};
    };
    AttendSpan(context_.attention, tile,
               {queries, keys.first, part({0, key_cols_}), part({key_cols_, to_value_.rows}), args_.scale},
               state);
  }

 private:
  static constexpr int kExpandedKeys = 48;

  const Context& context_;
  const AttentionArgs& args_;
  const Matrix& to_key_;
  const Matrix& to_value_;
  int key_cols_;
  bool in_pairs_;
  float* latent_;
  std::byte* staged_;
  FloatRows products_;
  Tensor rows_;
  const std::byte* addresses_[kSpanKeys];
  int first_position_ = 0;
};

// Returns the length of the runs of queries that are cut into tiles. A tile may mix several tokens, except in
// sparse attention, where each token has positions of its own.
int QueriesPerRun(const AttentionArgs& args, const AttentionSegment& segment, int group) {
  return args.selection.most > 0 ? group : segment.rows * group;
}

}  // namespace

void CpuDevice::PagedAttention(Tensor queries, const AttentionArgs& args, Tensor out) {
  const int group = queries.heads() / args.cache.heads;
  std::size_t count = 0;
  for (const AttentionSegment& segment : Segments(args)) {
    const int run = QueriesPerRun(args, segment, group);
    count += args.cache.heads * (segment.rows * group / run) * CeilDiv(run, kTileQueries);
  }
  Arena shared = context_.SharedScratch();
  const std::span tiles(shared.Take<QueryTile>(count).address(), count);
  const std::span ends(shared.Take<int>(count).address(), count);
  int spans = 0;
  count = 0;
  for (const AttentionSegment& segment : Segments(args)) {
    for (int head = 0; head < queries.heads(); head += group) {
      const int run = QueriesPerRun(args, segment, group);
      for (int query = 0; query < segment.rows * group; query += tiles[count++].lanes()) {
        tiles[count] = QueryTile(args, segment, head, group, {query, run - query % run});
        ends[count] = spans += tiles[count].end_span() - tiles[count].first_span();
      }
    }
  }

  const std::int64_t state_lanes =
      std::int64_t{spans} * (kStateValues + out.cols()) + Count(tiles) * queries.cols();
  const bool fits = shared.used() + state_lanes * std::int64_t{sizeof(Lanes)} <= Context::kSharedScratchBytes;
  if (fits && spans > Count(tiles) && Count(tiles) < 4 * (context_.pool.threads() - 1)) {
    return AttendSpansInParallel(context_, args, tiles, ends, shared.Take<Lanes>(state_lanes).address(),
                                 queries, out);
  }
  context_.pool.ParallelFor(Count(tiles), [&](int t, int thread) {
    Arena scratch = context_.ThreadScratch(thread);
    const Lanes* packed = tiles[t].Load(queries, TakesPairs(context_, args.cache, queries.cols()), scratch);
    Lanes* state = tiles[t].TakeFirstState(scratch, out);
    Lanes* later = TakeState(scratch, out.cols());
    for (int span = tiles[t].first_span(); span < tiles[t].end_span(); ++span) {
      AttendCachedSpan(context_, args, tiles[t], packed, span, later);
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
    const auto tile = [&](int t) {
      return QueryTile(args, piece, head, 1, {t * kTileQueries, piece.rows - t * kTileQueries});
    };

    Arena scratch = context_.ThreadScratch(thread);
    ExpandedSpan expanded(context_, args, expansion.keys.address()[head], expansion.values.address()[head],
                          scratch);
    const Lanes* packed[kExpandedQueries / kTileQueries];
    Lanes* states[kExpandedQueries / kTileQueries];
    for (int t = 0; t < tiles; ++t) {
      packed[t] = tile(t).Load(queries, expanded.in_pairs(), scratch);
      states[t] = tile(t).TakeFirstState(scratch, out);
    }
    Lanes* later = TakeState(scratch, out.cols());
    const int end = piece.first_position + piece.rows;
    for (int span = tile(0).first_span(); span * kSpanKeys < end; ++span) {
      expanded.Expand(piece, span * kSpanKeys, std::min(kSpanKeys, end - span * kSpanKeys), scratch);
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
