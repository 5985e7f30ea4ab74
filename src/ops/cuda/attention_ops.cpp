// The host side of attention: cuts it into slabs that fit in scratch memory, and launches the kernels.

#include <algorithm>
#include <bit>
#include <limits>

#include "ops/cuda/cuda_device.h"
#include "ops/cuda/kernels/attention.h"
#include "ops/cuda/products.h"
#include "ops/gpus.h"

namespace moiety::cuda {
namespace {

static_assert(ExactTiles::kCols == kMostGpuHeadCols && IndexTiles::kCols == kMostGpuIndexCols);

// The most rows of a short segment: a decoded token and its drafts.
constexpr int kShortSegmentRows = 8;
// The most ways of index scoring, whose bits do not depend on their number.
constexpr int kIndexWays = 128;

KeySource CachedKeys(const AttentionArgs& args) {
  return {args.segments.address(), Count(args.segments),  args.pages.address(), args.cache.rows,
          args.cache.heads,        args.cache.page_bytes, args.cache.ratio};
}

// Returns the view of an optional tensor, which has no data if the tensor is empty.
View ViewIfAny(Tensor tensor) { return tensor.empty() ? View() : View(tensor); }

// Returns the scale that dequantises column `col` of the KV cache: 1 unless the cache is FP8.
float CodeScale(const KvCache& cache, int col) {
  return cache.rows.dtype() == DType::kF8E4M3 ? cache.ScaleAt(col) : 1;
}

RowParts PartsOf(const KeySource& keys, Range first, Range second = {}) {
  const View& rows = keys.rows;
  const auto offsets = reinterpret_cast<std::intptr_t>(rows.data) | rows.row_bytes | rows.head_bytes |
                       keys.page_bytes | second.first * SizeOf(rows.dtype);
  return {first, second, offsets % 16 == 0 && (first.count | second.count) % kKeyStepCols == 0};
}

// One of the Attend kernels, and the limits of its shape.
struct AttendKernel {
  template <class Args, class Shape = typename Args::Shape>
  static constexpr AttendKernel Of() {
    return {
        [](Context& context, Grid grid, const AttendArgs& args) { context.queue->Launch(grid, Args{args}); },
        Shape::kWarps,
        Shape::kIsSliced ? Shape::kWarps : 1,
        Shape::kKeySteps * kKeyStepCols,
        Shape::kCols,
        Shape::kWays};
  }

  // Returns the warps of a team for heads of this size, or 0 if they are too wide.
  int Slices(int key_cols, int value_cols) const {
    const int needed =
        std::max(CeilDiv(key_cols, slice_key_cols), CeilDiv(value_cols, kValueSteps * kValueStepCols));
    const bool fits = needed <= most_slices && std::max(key_cols, value_cols) <= tile_cols;
    return fits ? static_cast<int>(std::bit_ceil<unsigned>(needed)) : 0;
  }

  void (*launch)(Context&, Grid, const AttendArgs&);
  int warps;
  int most_slices;
  int slice_key_cols;
  int tile_cols;
  int ways;
};

// The launches that attend with some queries. The kernel decides the bits, so only the precision, the type
// of the keys and the size of a head decide the kernel.
class Attender {
 public:
  enum class Keys { kCached, kExpanded };

  Attender(Context& context, Tensor queries, const AttentionArgs& args, Keys keys, int value_cols)
      : context_(context),
        kernel_(Choose(context.rounds, keys, args.cache.rows.dtype(), queries.cols(), value_cols)),
        args_{.queries = queries,
              .score_scale = args.scale * kLog2OfE * (keys == Keys::kExpanded ? 1 : CodeScale(args.cache, 0)),
              .window = args.window,
              .selected = args.selection.most > 0 ? args.selection.positions.address() : nullptr,
              .most_selected = args.selection.most,
              .selected_group = args.selection.group,
              .slices = kernel_.Slices(queries.cols(), value_cols)} {}

  int ways() const { return kernel_.ways; }

  void Attend(const KeySource& keys, int value_offset, const AttentionState& state,
              Range positions = {0, std::numeric_limits<int>::max()}) const {
    AttendArgs args = args_;
    args.keys = keys;
    args.state = state;
    args.positions = positions;
    // ldmatrix reads 8 columns at a time.
    const int key_cols = args.queries.cols;
    if (value_offset % 8 == 0 && value_offset <= key_cols &&
        value_offset + state.sums_cols() <= kernel_.tile_cols) {
      args.parts = PartsOf(keys, {0, std::max(key_cols, value_offset + state.value_cols)});
      args.value_offset = value_offset;
    } else {
      args.parts = PartsOf(keys, {0, key_cols}, {value_offset, state.value_cols});
    }

    const bool is_short = state.segment_places > 0;
    const int sharers = args.queries.heads / keys.heads;
    const bool has_few = args.selected != nullptr ? sharers <= kTeamQueries : is_short;
    const AttendKernel& kernel = &kernel_ == &kNarrow && has_few ? kInOneWarp : kernel_;
    const int size = kernel.warps / args.slices * kTeamQueries;
    args.row_queries = args.selected != nullptr ? RoundUp(sharers, size) : sharers;
    // Each long segment may end in a tile that is not full.
    const int tiles = is_short ? keys.segment_count * CeilDiv(state.segment_places * args.row_queries, size)
                               : state.rows.count * args.row_queries / size + keys.segment_count;
    kernel.launch(context_, {tiles, keys.heads, state.ways}, args);
  }

 private:
  static const AttendKernel& Choose(bool rounds, Keys keys, DType cached, int key_cols, int value_cols) {
    const auto fits = [&](const AttendKernel& kernel) { return kernel.Slices(key_cols, value_cols) > 0; };
    if (!fits(kExactly)) {
      Fail("attention on CUDA takes heads of up to {} columns, not keys of {} and values of {}",
           kExactly.tile_cols, key_cols, value_cols);
    }
    if (!rounds) return kExactly;
    if (keys == Keys::kExpanded) return fits(kExpanded) ? kExpanded : kExactly;
    if (cached == DType::kF32) return kExactly;
    return fits(kNarrow) ? kNarrow : kWide;
  }

  static constexpr AttendKernel kNarrow = AttendKernel::Of<AttendNarrowArgs>();
  static constexpr AttendKernel kInOneWarp = AttendKernel::Of<AttendInOneWarpArgs>();
  static constexpr AttendKernel kWide = AttendKernel::Of<AttendWideArgs>();
  static constexpr AttendKernel kExpanded = AttendKernel::Of<AttendExpandedArgs>();
  static constexpr AttendKernel kExactly = AttendKernel::Of<AttendExactlyArgs>();

  Context& context_;
  const AttendKernel& kernel_;
  AttendArgs args_;
};

// Allocates `state` for up to `wanted` rows, or short segments, in at most 1 / `share` of the scratch memory.
// Returns how many it holds.
int TakeState(const Context& context, int wanted, int share, AttentionState& state, Arena& scratch) {
  const std::int64_t floats = std::max(state.segment_places, 1) * state.place_floats();
  const int count = context.Fitting(scratch, share * floats * SizeOf(DType::kF32), wanted);
  state.data = scratch.Take<float>(count * floats).address();
  return count;
}

void MergeWays(Context& context, const MergeWaysArgs& args) {
  View merged = args.out;
  merged.rows = args.places;
  context.ForChunks(merged.chunks(), args);
}

// A scratch buffer that holds a range of an MLA cache's positions, expanded to a key and a value per head.
class Expander {
 public:
  Expander(Context& context, const KvCache& cache, const LatentExpansion& expansion, Tensor out, int ways,
           Arena scratch)
      : context_(context),
        cache_(cache),
        to_keys_(context, expansion.keys),
        to_values_(context, expansion.values),
        key_cols_(to_keys_.outputs + cache.key_cols - cache.value_cols) {
    const int cols = out.heads() * (key_cols_ + out.cols());
    const std::int64_t bytes = RowBytes(DType::kF32, cache.key_cols + cols) + to_keys_.inputs.row_bytes();
    // No two spans of a launch may share a way, or the bits would depend on how many fit.
    const int keys = kSpanKeys * context.Fitting(scratch, kSpanKeys * bytes, std::min(ways, 16));
    cached_ = scratch.TakeTensor(DType::kF32, keys, cache.key_cols);
    expanded_ = scratch.TakeTensor(DType::kF32, keys, cols).SplitHeads(out.heads());
    rest_ = scratch;
  }

  int capacity() const { return cached_.rows(); }
  int value_offset() const { return key_cols_; }

  // Expands `positions` of the source's first segment, and returns a source for the expanded keys.
  KeySource Expand(const KeySource& source, Range positions) {
    const Tensor cached = cached_.FirstRows(positions.count);
    const Tensor expanded = expanded_.FirstRows(positions.count);
    context_.ForChunks(View(cached).chunks(),
                       ReadCacheArgs{source, positions.first, CodeScale(cache_, 0), cached});
    const Tensor latents = cached.Cols(0, cache_.value_cols);
    MultiplyHeads(context_, latents, to_keys_, expanded.Cols(0, to_keys_.outputs), rest_);
    MultiplyHeads(context_, latents, to_values_, expanded.Cols(key_cols_, to_values_.outputs), rest_);
    // Every head gets the one rotary key.
    const int rotary_cols = key_cols_ - to_keys_.outputs;
    const View rotary = expanded.Cols(to_keys_.outputs, rotary_cols);
    context_.ForChunks(rotary.chunks(), CopyRowsArgs{cached.Cols(cache_.value_cols, rotary_cols), rotary});
    return {source.segments, 1, nullptr, expanded, expanded.heads()};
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

// The host does not know the segments' lengths, so each launch picks out its own segments.
void CudaDevice::PagedAttention(Tensor queries, const AttentionArgs& args, Tensor out) {
  if (args.segments.empty()) return;
  const KvCache& cache = args.cache;
  const KeySource keys = CachedKeys(args);
  const Attender attender(context_, queries, args, Attender::Keys::kCached, out.cols());
  Arena scratch = context_.Scratch();
  MergeWaysArgs merge{.value_scale = CodeScale(cache, cache.value_offset),
                      .out = out,
                      .other_logits = ViewIfAny(args.sinks),
                      .resumes = args.resumes,
                      .log_sums = ViewIfAny(args.log_sums)};
  merge.other_logits.row_bytes = 0;
  if (args.resumes) {
    // Several warps read a log-sum that one of them replaces, so they read a copy.
    const Tensor earlier = scratch.TakeFloats(args.log_sums.rows(), args.log_sums.cols());
    Copy(args.log_sums, earlier);
    merge.other_logits = earlier;
  }
  const auto attend = [&](const KeySource& some, const AttentionState& state, int places) {
    attender.Attend(some, cache.value_offset, state);
    merge.keys = some;
    merge.state = state;
    merge.places = places;
    MergeWays(context_, merge);
  };

  // No segment is longer than this, since each of the others has a row.
  const int longest = queries.rows() - keys.segment_count + 1;
  AttentionState split{.heads = out.heads(), .value_cols = out.cols(), .ways = attender.ways()};
  const int short_rows = context_.Fitting(scratch, split.place_floats() * SizeOf(DType::kF32),
                                          std::min(longest, kShortSegmentRows));
  split.segment_places = short_rows;
  Arena for_split = scratch;
  const int most_segments = TakeState(context_, keys.segment_count, /*share=*/1, split, for_split);
  for (int first = 0; first < keys.segment_count; first += most_segments) {
    KeySource some = keys;
    some.segments += first;
    some.segment_count = std::min(most_segments, keys.segment_count - first);
    attend(some, split, some.segment_count * short_rows);
  }
  if (longest == short_rows) return;

  AttentionState whole{.heads = out.heads(), .value_cols = out.cols(), .short_rows = short_rows};
  const int most_rows = TakeState(context_, queries.rows(), /*share=*/1, whole, scratch);
  for (int first = 0; first < queries.rows(); first += most_rows) {
    whole.rows = {first, std::min(most_rows, queries.rows() - first)};
    attend(keys, whole, whole.rows.count);
  }
}

// Every segment counts as long here, and each span as a way. The prompts' lengths decide the launches, so a
// step with prefill waits once to download its segments.
void CudaDevice::ExpandedAttention(Tensor queries, const AttentionArgs& args,
                                   const LatentExpansion& expansion, Tensor out) {
  if (args.segments.empty()) return;
  if (args.window != 0 || args.selection.most > 0 || args.cache.ratio != 1)
    Fail("attention over expanded latents takes no window, selection or compressed cache");
  const Attender attender(context_, queries, args, Attender::Keys::kExpanded, out.cols());
  Arena scratch = context_.Scratch();
  AttentionState state{.heads = out.heads(), .value_cols = out.cols()};
  const int most_rows = TakeState(context_, queries.rows(), /*share=*/2, state, scratch);
  Expander expander(context_, args.cache, expansion, out, attender.ways(), scratch);
  KeySource cached = CachedKeys(args);
  cached.segment_count = 1;
  for (const AttentionSegment& segment : context_.OnHost(args.segments)) {
    for (int done = 0; done < segment.rows; done += most_rows) {
      state.rows = {segment.first_row + done, std::min(most_rows, segment.rows - done)};
      const int keys = segment.first_position + done + state.rows.count;
      for (int first = 0; first < keys; first += expander.capacity()) {
        const Range positions{first, std::min(expander.capacity(), keys - first)};
        attender.Attend(expander.Expand(cached, positions), expander.value_offset(), state, positions);
      }
      MergeWays(context_, {cached, state, state.rows.count, 1, out});
    }
    ++cached.segments;
  }
}

void CudaDevice::SelectPositions(const IndexQueries& queries, const AttentionArgs& args,
                                 const Selection& out) {
  if (args.segments.empty()) return;
  const int cols = queries.queries.cols();
  if (cols > IndexTiles::kCols)
    Fail("an indexer on CUDA takes heads of up to {} columns, not {}", IndexTiles::kCols, cols);
  // An upper bound on any sequence's length. As a power of two, it seldom changes a decode step's launches.
  const std::int64_t slots = std::bit_ceil<std::uint64_t>(args.pages.size()) * kPageTokens;
  const auto keys = static_cast<int>(
      CeilDiv<std::int64_t>(std::min<std::int64_t>(slots, args.cache.rows.rows()), args.cache.ratio));
  const int rows = queries.queries.rows();
  Arena scratch = context_.Scratch();
  const Tensor room =
      scratch.TakeTensor(DType::kF32, context_.Fitting(scratch, RowBytes(DType::kF32, keys), rows), keys);
  const KeySource source = CachedKeys(args);
  const auto ways = static_cast<int>(std::bit_ceil<unsigned>(std::min(CeilDiv(keys, kSpanKeys), kIndexWays)));
  for (int first = 0; first < rows; first += room.rows()) {
    const Tensor scores = room.FirstRows(std::min(room.rows(), rows - first));
    context_.queue->Launch({scores.rows(), ways},
                           ScoreIndexArgs{queries.queries, ViewIfAny(queries.weights), source,
                                          PartsOf(source, {0, cols}), out.most, first, scores});
    context_.queue->Launch({scores.rows()},
                           KeepBestArgs{source, out.most, first, scores, out.positions.address()});
  }
}

}  // namespace moiety::cuda
