// The indexer of sparse attention: scores the cached keys, and selects the top-k positions for each row.

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "ops/cpu/cache_reader.h"

namespace moiety::cpu {
namespace {

constexpr int kScoredKeysPerTask = 512;
constexpr int kScoredKeysPerBlock = 32;

// A row with more positions than it may attend to, so that its keys must be scored.
struct ScoredRow {
  const AttentionSegment* segment;
  int row;
  int keys;
  float* scores;
  int tasks_so_far;  // The scoring tasks of all rows up to and including this one.
};

void ScoreKeys(const Context& context, const IndexQueries& index, const AttentionArgs& args,
               const ScoredRow& row, Range keys, Arena scratch) {
  const CacheReader cache(context, args, *row.segment, 0);
  const DType dtype = args.cache.rows.dtype();
  const int heads = index.queries.heads();
  const int cols = index.queries.cols();
  Lanes* packed = scratch.Take<Lanes>(CeilDiv(heads, kTileQueries) * cols).address();
  std::fill_n(packed, CeilDiv(heads, kTileQueries) * cols, Lanes{});
  for (int head = 0; head < heads; ++head) {
    const float* query = index.queries.address<float>(row.row, head);
    for (int col = 0; col < cols; ++col)
      packed[head / kTileQueries * cols + col].of[head % kTileQueries] = query[col];
  }
  float* weights = scratch.Take<float>(heads).address();
  for (int head = 0; head < heads; ++head)
    weights[head] = index.weights.empty() ? 1 : index.weights.address<float>(row.row)[head];
  for (int first = keys.first; first < keys.end(); first += kScoredKeysPerBlock) {
    const int count = std::min(kScoredKeysPerBlock, keys.end() - first);
    const std::byte* rows[kScoredKeysPerBlock];
    for (int i = 0; i < count; ++i) rows[i] = cache.Row(first + i);
    const KeyRows block{std::span(rows, count), {0, cols}, dtype};
    Lanes sums[kScoredKeysPerBlock] = {};
    for (int head = 0; head < heads; head += kTileQueries) {
      const int lanes = std::min(kTileQueries, heads - head);
      Lanes dots[kScoredKeysPerBlock];
      context.attention.score(packed + head / kTileQueries * cols, lanes, block, cols * SizeOf(dtype), dots);
      for (int i = 0; i < count; ++i) {
        for (int lane = 0; lane < lanes; ++lane)
          sums[i].of[lane] += weights[head + lane] * std::max(dots[i].of[lane], 0.0F);
      }
    }
    for (int i = 0; i < count; ++i) {
      const float score = std::accumulate(std::begin(sums[i].of), std::end(sums[i].of), 0.0F);
      // A NaN becomes -infinity, since top-k needs a total order.
      row.scores[first + i] = std::isnan(score) ? -std::numeric_limits<float>::infinity() : score;
    }
  }
}

// Fills `positions` with the indices of the highest scores, in ascending order. Ties go to the lower index.
void KeepBest(std::span<const float> scores, std::span<std::int32_t> positions, Arena scratch) {
  const std::span ranked(scratch.Take<float>(Count(scores)).address(), scores.size());
  std::ranges::copy(scores, ranked.begin());
  std::ranges::nth_element(ranked, ranked.begin() + Count(positions) - 1, std::greater());
  const float threshold = ranked[positions.size() - 1];
  auto ties = std::ranges::count(ranked.first(positions.size()), threshold);
  auto next = positions.begin();
  for (int key = 0; key < Count(scores); ++key) {
    if (scores[key] > threshold || (scores[key] == threshold && ties-- > 0)) *next++ = key;
  }
}

}  // namespace

void CpuDevice::SelectPositions(const IndexQueries& queries, const AttentionArgs& args,
                                const Selection& out) {
  const auto positions_of = [&](std::int64_t row) {
    return std::span(out.positions.address() + row * out.most, out.most);
  };
  Arena scratch = context_.SharedScratch();
  ScoredRow* const waiting = scratch.Take<ScoredRow>(queries.queries.rows()).address();
  const Arena after_rows = scratch;
  std::size_t count = 0;
  const auto finish_waiting = [&] {
    const std::span rows(waiting, count);
    context_.pool.ParallelFor(rows.empty() ? 0 : rows.back().tasks_so_far, [&](int task, int thread) {
      const ScoredRow& row = *std::ranges::upper_bound(rows, task, {}, &ScoredRow::tasks_so_far);
      const int first = (row.tasks_so_far - 1 - task) * kScoredKeysPerTask;
      ScoreKeys(context_, queries, args, row, {first, std::min(kScoredKeysPerTask, row.keys - first)},
                context_.ThreadScratch(thread));
    });
    context_.pool.ParallelFor(Count(rows), [&](int i, int thread) {
      KeepBest(std::span(rows[i].scores, rows[i].keys), positions_of(rows[i].row),
               context_.ThreadScratch(thread));
    });
    scratch = after_rows;
    count = 0;
  };

  for (const AttentionSegment& segment : Segments(args)) {
    for (int i = 0; i < segment.rows; ++i) {
      const int row = segment.first_row + i;
      const int keys = (segment.first_position + i + 1) / args.cache.ratio;
      if (keys <= out.most) {
        std::iota(positions_of(row).begin(), positions_of(row).begin() + keys, 0);
        continue;
      }
      if (scratch.used() + RoundUp(keys, 16) * SizeOf(DType::kF32) > Context::kSharedScratchBytes)
        finish_waiting();
      const int tasks =
          CeilDiv(keys, kScoredKeysPerTask) + (count == 0 ? 0 : waiting[count - 1].tasks_so_far);
      waiting[count++] = {&segment, row, keys, scratch.Take<float>(keys).address(), tasks};
    }
  }
  finish_waiting();
}

}  // namespace moiety::cpu
