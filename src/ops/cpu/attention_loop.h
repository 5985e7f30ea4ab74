#pragma once

#include <algorithm>
#include <atomic>
#include <bit>

#include "ops/cpu/query_tile.h"

// How attention is divided among threads.
//
// The context is cut into spans at multiples of 256 positions. Each span gets a softmax of its own, and the
// spans are merged in a binary tree that their positions alone fix. A task is any subtree: the arithmetic is
// the same, so the choice is free to follow the batch and the thread count.

namespace moiety::cpu {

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

  // Takes from `shared` what it needs. The runs are as short as that memory allows, down to enough tasks.
  AttentionLoop(const Context& context, std::span<const QueryTile> tiles, Tensor out, Arena& shared)
      : context_(context), tiles_(tiles), out_(out) {
    std::int64_t spans = 0;
    for (const QueryTile& tile : tiles) spans += tile.spans().count;
    const std::int64_t even = std::clamp<std::int64_t>(spans / context.enough_tasks(), 1, kWholeTile);
    run_spans_ =
        context.pool.threads() == 1 ? kWholeTile : static_cast<int>(std::bit_floor<std::uint64_t>(even));
    splits_ = {shared.Take<TileSplit>(Count(tiles)).address(), tiles.size()};
    const std::int64_t room = context.shared_scratch_bytes() - shared.used();
    while (Arena::Measure([&](Arena& counter) { LayOut(counter); }) > room) run_spans_ *= 2;
    LayOut(shared);
  }

  void Run(int row_bytes, AttendRun attend) const {
    std::int64_t keys = 0;
    for (const QueryTile& tile : tiles_) keys += tile.keys().count;
    for (const TileSplit& split : splits_) std::fill_n(split.arrived.address(), split.arrived.size(), false);
    const int tasks = splits_.empty() ? 0 : splits_.back().tasks.end();
    context_.pool.Run({tasks, keys * row_bytes}, [&](int task, int thread) {
      const TileSplit& split = OwnerOfTask(splits_, task);
      const auto t = static_cast<int>(&split - splits_.data());
      const QueryTile& tile = tiles_[t];
      const TileStates states(context_, tile, out_.cols());
      const int run = split.runs.first + task - split.tasks.first;
      const int first = std::max(run * run_spans_, tile.spans().first);
      Arena scratch = context_.ThreadScratch(thread);
      const FloatRows own = split.runs.count == 1 ? states.Take(scratch) : split.StatesOf(run, states);
      attend(t, {first, std::min((run + 1) * run_spans_, tile.spans().end()) - first}, own, scratch);
      if (split.runs.count == 1) return tile.Store(context_.attention, own, out_, scratch);
      if (split.MergeUpwards(run, states))
        tile.Store(context_.attention, split.StatesOf(split.runs.first, states), out_, scratch);
    });
  }

 private:
  // More spans than any context has.
  static constexpr int kWholeTile = 1 << 20;

  // A tile's tasks, and with several, their results.
  struct TileSplit {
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
    Range tasks;
    float* states;
    DeviceSpan<bool> arrived;  // Whether one half of a subtree is done, by the first run of its later half.
  };

  void LayOut(Arena& shared) {
    for (int t = 0; t < Count(tiles_); ++t) {
      const Range spans = tiles_[t].spans();
      const Range runs{spans.first / run_spans_, CeilDiv(spans.end(), run_spans_) - spans.first / run_spans_};
      const int kept = runs.count == 1 ? 0 : runs.count;
      splits_[t] = {
          runs,
          {t == 0 ? 0 : splits_[t - 1].tasks.end(), runs.count},
          shared.Take<float>(kept * TileStates(context_, tiles_[t], out_.cols()).floats()).address(),
          shared.Take<bool>(kept)};
    }
  }

  const Context& context_;
  std::span<const QueryTile> tiles_;
  Tensor out_;
  int run_spans_;  // A power of two.
  std::span<TileSplit> splits_;
};

}  // namespace moiety::cpu
