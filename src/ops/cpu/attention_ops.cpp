// Attention over the paged KV cache: as it is stored, or with MLA's latents expanded.

#include <algorithm>
#include <bit>

#include "ops/cpu/attention_loop.h"
#include "ops/cpu/expanded_span.h"

namespace moiety::cpu {
namespace {

// The most queries that share one packing of a span's rows, and the fewest that are worth one.
constexpr int kMaxTileQueries = 128;
constexpr int kMinTileQueries = 2;
// The queries that the kernel holds in registers. Tiles are multiples of it where they can be.
constexpr int kRegisterTileQueries = 8;

// Bounds the queries that share one expansion of the MLA latents. A thread's scratch holds their states for
// each level of the tree.
constexpr int kExpandedStateFloats = 1 << 18;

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

FloatRows LoadQueries(const Context& context, const RowFormat& format, const QueryTile& tile, Tensor queries,
                      Arena& scratch) {
  return LoadQueries(context.row, format, tile.count(), scratch, [&](int i) { return tile.Row(queries, i); });
}

// Computes the states of up to kMaxTileQueries over one span. `rows` are those of tile.KeysIn(span).
void AttendSpan(const Context& context, const RowFormat& format, const QueryTile& tile, FloatRows queries,
                int span, const SpanRows& rows, const SpanRows* next_rows, FloatRows states, Arena scratch) {
  if (rows.count == 0) {
    std::fill_n(states.data, tile.count() * states.stride, 0.0F);
    for (int query = 0; query < tile.count(); ++query) states[query][kStateMax] = kNoScore;
    return;
  }
  Range visible[kMaxTileQueries];
  const int first_key = tile.KeysIn(span).first;
  for (int query = 0; query < tile.count(); ++query) {
    const Range keys = tile.Visible(query);
    visible[query] = {keys.first - first_key, std::min(keys.end(), first_key + rows.count) - keys.first};
  }
  context.attention.attend({format, queries, tile.count(), rows, next_rows,
                            scratch.Take<float>(tile.count() * kScoreCols).address()},
                           visible, states);
}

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
  const std::uint64_t share = std::min<std::int64_t>(query_spans / context_.pool.threads(), kMaxTileQueries);
  const int most = share < kMinTileQueries ? kRegisterTileQueries : static_cast<int>(std::bit_floor(share));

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
  if (args.segments.empty()) return;
  if (args.window != 0 || args.selection.most > 0 || args.cache.ratio != 1)
    Fail("attention over expanded latents takes no window, selection or compressed cache");
  const int most = std::max(kMaxTileQueries, kExpandedStateFloats / RoundUp(out.cols(), 2 * kAttendedLanes));
  Arena shared = context_.SharedScratch();
  const std::span tiles = CutIntoTiles(args, queries.heads(), /*group=*/1, most, shared);
  const AttentionLoop loop(context_, tiles, out, shared);
  const StagedLatents latents(context_, args, expansion, shared);
  loop.Run(static_cast<int>(args.cache.rows.row_bytes()),
           [&](int t, Range spans, FloatRows states, Arena scratch) {
             const QueryTile& tile = tiles[t];
             const int head = tile.cache_head();
             ExpandedSpan expanded(context_, args, latents, expansion.keys.address()[head],
                                   expansion.values.address()[head], scratch);
             const FloatRows loaded = LoadQueries(context_, expanded.format(), tile, queries, scratch);
             const auto attend = [&](int span, FloatRows of_span, Arena rest) {
               expanded.Expand(tile.segment(), tile.KeysIn(span), rest);
               for (int first = 0; first < tile.count(); first += kMaxTileQueries) {
                 const QueryTile part = tile.Part({first, std::min(kMaxTileQueries, tile.count() - first)});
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
