// The host side of attention: cuts it into slabs that fit in scratch memory, and launches the kernels.

#include <algorithm>
#include <bit>
#include <limits>

#include "ops/cuda/cuda_device.h"
#include "ops/cuda/kernels/attention.h"
#include "ops/cuda/products.h"

namespace moiety::cuda {
namespace {

// The number of ways that paged attention splits the keys. With 8 KV heads, or 8 tiles of MLA's heads, one
// sequence then has a block for nearly every SM.
constexpr int kWays = 16;

KeySource CachedKeys(const AttentionArgs& args) {
  return {args.segments.address(), Count(args.segments), args.pages.address(),  0,
          args.cache.rows,         args.cache.heads,     args.cache.page_bytes, args.cache.ratio};
}

// Returns the view of an optional tensor, which has no data if the tensor is empty.
View ViewIfAny(Tensor tensor) { return tensor.empty() ? View() : View(tensor); }

// Returns the scale that dequantises column `col` of the KV cache: 1 unless the cache is FP8.
float CodeScale(const KvCache& cache, int col) {
  return cache.rows.dtype() == DType::kF8E4M3 ? cache.ScaleAt(col) : 1;
}

// Allocates the softmax state for up to `rows` rows, in at most 1 / `share` of the scratch memory.
AttentionState TakeState(const Context& context, Tensor out, int rows, int ways, int share, Arena& scratch) {
  const std::int64_t floats = std::int64_t{out.heads()} * ways * (2 + out.cols());
  rows = context.Fitting(scratch, share * floats * SizeOf(DType::kF32), rows);
  return {scratch.Take<float>(rows * floats).address(), {0, rows}, out.heads(), ways, out.cols()};
}

AttendArgs AttendingTo(const Context& context, Tensor queries, const AttentionArgs& args) {
  const Selection& selection = args.selection;
  return {.queries = queries,
          .keys = CachedKeys(args),
          .score_scale = args.scale,
          .window = args.window,
          .selected = selection.most > 0 ? selection.positions.address() : nullptr,
          .most_selected = selection.most,
          .selected_group = selection.group,
          .planes = context.rounds ? 2 : 3,
          .end_position = std::numeric_limits<int>::max()};
}

void Attend(Context& context, const AttendArgs& args) {
  const int tiles = args.keys.heads * CeilDiv(args.queries.heads / args.keys.heads, kTileQueries);
  context.queue->Launch({args.state.rows.count, tiles, args.state.ways}, args);
}

void MergeWays(Context& context, const MergeWaysArgs& args) {
  context.ForChunks(std::int64_t{args.state.rows.count} * args.state.heads, args);
}

// A scratch buffer that holds a range of an MLA cache's positions, expanded to a key and a value per head.
class Expander {
 public:
  Expander(Context& context, const KvCache& cache, const LatentExpansion& expansion, Tensor out,
           Arena scratch)
      : context_(context),
        cache_(cache),
        to_keys_(context, expansion.keys),
        to_values_(context, expansion.values),
        key_cols_(to_keys_.outputs + cache.key_cols - cache.value_cols) {
    const int cols = out.heads() * (key_cols_ + out.cols());
    const std::int64_t bytes = RowBytes(DType::kF32, cache.key_cols + cols) + to_keys_.inputs.row_bytes();
    const int keys = kSpanKeys * context.Fitting(scratch, kSpanKeys * bytes, /*wanted=*/16);
    cached_ = scratch.TakeTensor(DType::kF32, keys, cache.key_cols);
    expanded_ = scratch.TakeTensor(DType::kF32, keys, cols).SplitHeads(out.heads());
    rest_ = scratch;
  }

  int capacity() const { return cached_.rows(); }
  int value_offset() const { return key_cols_; }

  // Expands `positions` of the source's first segment, and returns a source for the expanded keys.
  KeySource Expand(KeySource source, Range positions) {
    source.first_position = positions.first;
    const Tensor cached = cached_.FirstRows(positions.count);
    const Tensor expanded = expanded_.FirstRows(positions.count);
    context_.ForChunks(View(cached).chunks(), ReadCacheArgs{source, CodeScale(cache_, 0), cached});
    const Tensor latents = cached.Cols(0, cache_.value_cols);
    MultiplyHeads(context_, latents, to_keys_, expanded.Cols(0, to_keys_.outputs), rest_);
    MultiplyHeads(context_, latents, to_values_, expanded.Cols(key_cols_, to_values_.outputs), rest_);
    // Every head gets the one rotary key.
    const int rotary_cols = key_cols_ - to_keys_.outputs;
    const View rotary = expanded.Cols(to_keys_.outputs, rotary_cols);
    context_.ForChunks(rotary.chunks(), CopyRowsArgs{cached.Cols(cache_.value_cols, rotary_cols), rotary});
    return {source.segments, 1, nullptr, positions.first, expanded, expanded.heads()};
  }

 private:
  Context& context_;
  const KvCache& cache_;
  Matrices to_keys_;
  Matrices to_values_;
  int key_cols_;
  Tensor cached_;
  Tensor expanded_;
  Arena rest_;
};

}  // namespace

void CudaDevice::PagedAttention(Tensor queries, const AttentionArgs& args, Tensor out) {
  if (args.segments.empty()) return;
  Arena scratch = context_.Scratch();
  AttendArgs work = AttendingTo(context_, queries, args);
  work.value_offset = args.cache.value_offset;
  if (args.cache.rows.dtype() == DType::kF32) work.planes = 3;
  work.score_scale *= CodeScale(args.cache, 0);
  work.state = TakeState(context_, out, queries.rows(), kWays, /*share=*/1, scratch);
  const float* sinks = args.sinks.empty() ? nullptr : args.sinks.address<float>();
  for (int first = 0, most = work.state.rows.count; first < queries.rows(); first += most) {
    work.state.rows = {first, std::min(most, queries.rows() - first)};
    Attend(context_, work);
    MergeWays(context_, {work.keys, work.state, sinks, CodeScale(args.cache, args.cache.value_offset), out,
                         ViewIfAny(args.log_sums), args.resumes});
  }
}

// Prefill has enough queries to fill the GPU with one way. The prompts' lengths decide the launches, so a
// step with prefill waits once to download its segments.
void CudaDevice::ExpandedAttention(Tensor queries, const AttentionArgs& args,
                                   const LatentExpansion& expansion, Tensor out) {
  if (args.segments.empty()) return;
  if (args.window != 0 || args.selection.most > 0 || args.cache.ratio != 1)
    Fail("attention over expanded latents takes no window, selection or compressed cache");
  Arena scratch = context_.Scratch();
  AttendArgs work = AttendingTo(context_, queries, args);
  work.state = TakeState(context_, out, queries.rows(), /*ways=*/1, /*share=*/2, scratch);
  const int most_rows = work.state.rows.count;
  Expander expander(context_, args.cache, expansion, out, scratch);
  work.value_offset = expander.value_offset();
  KeySource cached = CachedKeys(args);
  for (const AttentionSegment& segment : context_.OnHost(args.segments)) {
    for (int done = 0; done < segment.rows; done += most_rows) {
      work.state.rows = {segment.first_row + done, std::min(most_rows, segment.rows - done)};
      const int keys = segment.first_position + done + work.state.rows.count;
      for (int first = 0; first < keys; first = work.end_position) {
        work.end_position = std::min(first + expander.capacity(), keys);
        work.keys = expander.Expand(cached, {first, work.end_position - first});
        Attend(context_, work);
      }
      MergeWays(context_, {work.keys, work.state, nullptr, 1, out});
    }
    ++cached.segments;
  }
}

void CudaDevice::SelectPositions(const IndexQueries& queries, const AttentionArgs& args,
                                 const Selection& out) {
  if (args.segments.empty()) return;
  // An upper bound on any sequence's length. As a power of two, it seldom changes a decode step's launches.
  const std::int64_t slots = std::bit_ceil<std::uint64_t>(args.pages.size()) * kPageTokens;
  const auto keys = static_cast<int>(
      CeilDiv<std::int64_t>(std::min<std::int64_t>(slots, args.cache.rows.rows()), args.cache.ratio));
  const int rows = queries.queries.rows();
  Arena scratch = context_.Scratch();
  const Tensor room =
      scratch.TakeTensor(DType::kF32, context_.Fitting(scratch, RowBytes(DType::kF32, keys), rows), keys);
  const KeySource source = CachedKeys(args);
  for (int first = 0; first < rows; first += room.rows()) {
    const Tensor scores = room.FirstRows(std::min(room.rows(), rows - first));
    context_.queue->Launch(
        {scores.rows(), std::min(CeilDiv(keys, kSpanKeys), 8 * kWays)},
        ScoreIndexArgs{queries.queries, ViewIfAny(queries.weights), source, out.most, first, scores});
    context_.queue->Launch({scores.rows()},
                           KeepBestArgs{source, out.most, first, scores, out.positions.address()});
  }
}

}  // namespace moiety::cuda
