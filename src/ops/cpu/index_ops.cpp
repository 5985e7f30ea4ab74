// The indexer of sparse attention: scores the cached keys, and selects the top-k positions for each row.

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <utility>

#include "ops/cpu/cache_reader.h"

namespace moiety::cpu {
namespace {

constexpr int kScoredKeysPerTask = 2 * kSpanKeys;

// A row with more positions than it may attend to, so that its keys must be scored.
struct ScoredRow {
  const AttentionSegment* segment;
  int row;
  std::span<float> scores;
  // The highest score of each block of keys. The scoring tasks find them, which leaves little for the one
  // task that selects.
  std::span<float> maxima;
  int block_keys;
  Range tasks;  // Those that score its keys.
};

void ScoreKeys(const Context& context, const IndexQueries& index, const AttentionArgs& args,
               const ScoredRow& row, Range keys, Arena scratch) {
  const CacheReader cache(context, args, *row.segment, 0);
  const int heads = index.queries.heads();
  const RowFormat format{.dtype = args.cache.rows.dtype(), .key_cols = index.queries.cols()};
  const FloatRows queries = LoadQueries(context.row, format, heads, scratch, [&](int head) {
    return index.queries.address<float>(row.row, head);
  });
  float* dots = scratch.Take<float>(heads * kScoreCols).address();
  float* weights = scratch.Take<float>(heads).address();
  for (int head = 0; head < heads; ++head)
    weights[head] = index.weights.empty() ? 1 : index.weights.address<float>(row.row)[head];

  SpanRows rows[2];
  const auto list = [&](int first) {
    SpanRows& listed = rows[first / kSpanKeys % 2];
    const int count = std::clamp(Count(row.scores) - first, 0, kSpanKeys);
    cache.Rows({first, count}, listed.at);
    listed.Close(count);
    return &listed;
  };
  const SpanRows* next = list(keys.first);
  for (int first = keys.first; first < keys.end(); first += kSpanKeys) {
    const SpanRows* own = std::exchange(next, list(first + kSpanKeys));
    context.attention.index({format, queries, heads, *own, next, dots}, weights, &row.scores[first]);
  }
  for (int first = keys.first; first < keys.end(); first += row.block_keys) {
    row.maxima[first / row.block_keys] =
        std::ranges::max(row.scores.subspan(first, std::min(row.block_keys, keys.end() - first)));
  }
}

// Returns the value that is at `rank`, from 1, in descending order. The higher ones move before it.
float NthHighest(std::span<float> values, int rank) {
  std::ranges::nth_element(values, values.begin() + rank - 1, std::greater());
  return values[rank - 1];
}

// Fills `positions` with the indices of the highest scores, in ascending order. Ties go to the lower index.
void KeepBest(const ScoredRow& row, std::span<std::int32_t> positions, Arena scratch) {
  const int keys = Count(row.scores);
  float* ranked = scratch.Take<float>(keys).address();
  std::int32_t* candidates = scratch.Take<std::int32_t>(keys + 1).address();
  // If that many blocks reach a score, so do that many keys.
  const float floor = NthHighest({ranked, std::ranges::copy(row.maxima, ranked).out}, Count(positions));
  int count = 0;
  for (int block = 0; block < Count(row.maxima); ++block) {
    if (row.maxima[block] < floor) continue;
    for (int key = block * row.block_keys; key < std::min((block + 1) * row.block_keys, keys); ++key) {
      candidates[count] = key;
      count += row.scores[key] >= floor ? 1 : 0;
    }
  }

  float* end =
      std::transform(candidates, candidates + count, ranked, [&](int key) { return row.scores[key]; });
  const float threshold = NthHighest({ranked, end}, Count(positions));
  auto ties = std::count(ranked, ranked + Count(positions), threshold);
  std::copy_if(candidates, candidates + count, positions.begin(), [&](int key) {
    return row.scores[key] > threshold || (row.scores[key] == threshold && ties-- > 0);
  });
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
  const std::int64_t key_bytes = queries.queries.cols() * SizeOf(args.cache.rows.dtype());
  const auto finish_waiting = [&] {
    const std::span rows(waiting, count);
    const int tasks = rows.empty() ? 0 : rows.back().tasks.end();
    context_.pool.Run({tasks, key_bytes * kScoredKeysPerTask * tasks}, [&](int task, int thread) {
      const ScoredRow& row = OwnerOfTask(rows, task);
      const int keys = Count(row.scores);
      const int first = (task - row.tasks.first) * kScoredKeysPerTask;
      ScoreKeys(context_, queries, args, row, {first, std::min(kScoredKeysPerTask, keys - first)},
                context_.ThreadScratch(thread));
    });
    context_.pool.ParallelFor(Count(rows), [&](int i, int thread) {
      KeepBest(rows[i], positions_of(rows[i].row), context_.ThreadScratch(thread));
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
      const auto block_keys =
          static_cast<int>(std::bit_floor<unsigned>(std::clamp(keys / (2 * out.most), 1, kSpanKeys)));
      const int floats = keys + CeilDiv(keys, block_keys);
      if (scratch.used() + RoundUp(floats, 16) * SizeOf(DType::kF32) > Context::kSharedScratchBytes)
        finish_waiting();
      const Range tasks{count == 0 ? 0 : waiting[count - 1].tasks.end(), CeilDiv(keys, kScoredKeysPerTask)};
      const std::span room(scratch.Take<float>(floats).address(), floats);
      waiting[count++] = {&segment, row, room.first(keys), room.subspan(keys), block_keys, tasks};
    }
  }
  finish_waiting();
}

}  // namespace moiety::cpu
