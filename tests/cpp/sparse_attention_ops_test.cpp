// Conformance tests of the indexer, and of attention over what it selects.

#include "attention_test.h"

namespace moiety::test {
namespace {

TEST_P(DeviceTest, SparseAttentionSeesThePositionsWithTheBestIndexScores) {
  constexpr int kCols = 5;
  constexpr int kHeads = 70;  // More than a GPU's block takes at a time.
  constexpr int kMost = 270;
  // Small integers, so that the scores are exact and many are tied.
  const auto integers = [&](int count) {
    Floats values = Random(count);
    for (float& value : values) value = std::round(value);
    return values;
  };
  const Floats rows = integers(kLength * 2 * kCols);
  const Floats queries = integers(4 * kHeads * kCols);
  const Floats weights = integers(4 * kHeads);
  const KvCache cache{Zeros(kLength, 2 * kCols, storage()), 1, kCols, 0, kCols};
  device().StoreInCache(Put(rows, 2 * kCols), PutArray(Slots()), cache, 0);
  const Tensor q = Put(queries, kHeads * kCols).SplitHeads(kHeads);
  AttentionArgs args{PutArray<AttentionSegment>({{0, 3, kMost - 2, 0}, {3, 1, kLength - 1, 0}}),
                     PutArray(ReversedPages()), cache, kScale};
  args.selection = {PutArray(std::vector<int>(4 * kMost)), kMost};
  AttentionArgs index_keys = args;
  index_keys.cache.rows = cache.rows.Cols(kCols, kCols);
  device().SelectPositions({q, Put(weights, kHeads)}, index_keys, args.selection);
  const Tensor out = Zeros(4, kHeads * kCols).SplitHeads(kHeads);
  device().PagedAttention(q, args, out);

  for (const auto& [row, keys] : {std::pair{0, kMost - 1}, {1, kMost}, {2, kMost + 1}, {3, kLength}}) {
    Floats scores(keys);
    for (int i = 0; i < keys * kHeads; ++i) {
      const float* query = &queries[(row * kHeads + i % kHeads) * kCols];
      const float dot = std::inner_product(query, query + kCols, &rows[(2 * (i / kHeads) + 1) * kCols], 0.0F);
      scores[i / kHeads] += weights[row * kHeads + i % kHeads] * std::max(dot, 0.0F);
    }
    std::vector<int> best(keys);
    std::iota(best.begin(), best.end(), 0);
    std::ranges::stable_sort(best, std::greater(), [&](int key) { return scores[key]; });
    best.resize(std::min(keys, kMost));
    std::ranges::sort(best);
    EXPECT_EQ(GetArray(args.selection.positions.Slice(row * kMost, Count(best))), best);
    const auto chosen = [&](int i) { return Slice(rows, best[i] * 2 * kCols, kCols); };
    const int last_head = ((row + 1) * kHeads - 1) * kCols;
    EXPECT_TRUE(Near(Slice(Get(out), last_head, kCols),
                     PlainAttention(Slice(queries, last_head, kCols), 0, Count(best) - 1, chosen, chosen,
                                    AttendsInBF16(GetParam()))));
  }
}

// An indexer over a compressed cache, with no weights, chooses among that cache's entries or among the groups
// of positions that they stand for.
TEST_P(DeviceTest, CompressedEntriesAreSelectedAndResumeASoftmax) {
  constexpr int kCols = 6;
  constexpr int kHeads = 2;
  constexpr int kMost = 5;
  constexpr int kWindow = 3;
  const std::vector<int> positions = {1, 2, 3, 22, 23, 24, kLength - 1};
  const int count = Count(positions);
  const Floats recent = Stored(Random(kLength * kCols));
  const Floats pooled = Stored(Random(kLength * kCols));
  const Floats queries = Random(count * kHeads * kCols);
  const Floats sinks = {2, -1};
  const Tensor q = Put(queries, kHeads * kCols).SplitHeads(kHeads);
  const std::vector<int> slots = Slots();
  const AttentionArgs plain{PutArray<AttentionSegment>({{0, 3, 1, 0}, {3, 3, 22, 0}, {6, 1, kLength - 1, 0}}),
                            PutArray(ReversedPages()),
                            {Put(recent, kCols, storage()), 1, kCols, 0, kCols},
                            kScale};
  for (const int ratio : {4, 3, 20}) {
    AttentionArgs compressed = plain;
    compressed.cache.rows = Put(pooled, kCols, storage());
    compressed.cache.ratio = ratio;
    compressed.selection = {PutArray(std::vector<int>(count * kMost)), kMost};
    device().SelectPositions({q}, compressed, compressed.selection);

    AttentionArgs grouped = plain;
    grouped.selection = {compressed.selection.positions, kMost, ratio};
    const Tensor of_groups = Zeros(count, kHeads * kCols).SplitHeads(kHeads);
    device().PagedAttention(q, grouped, of_groups);

    AttentionArgs window = plain;
    window.window = kWindow;
    window.sinks = Put(sinks, kHeads);
    compressed.log_sums = window.log_sums = Zeros(count, kHeads);
    compressed.resumes = true;
    const Tensor of_both = Zeros(count, kHeads * kCols).SplitHeads(kHeads);
    device().PagedAttention(q, window, of_both);
    device().PagedAttention(q, compressed, of_both);

    const auto token = [&](int position) { return Slice(recent, slots[position] * kCols, kCols); };
    const auto entry = [&](int index) {
      const int slot = slots[(index + 1) * ratio - 1];
      return Slice(pooled, (slot - slot % kPageTokens + slot % kPageTokens / ratio) * kCols, kCols);
    };
    for (int row = 0; row < count; ++row) {
      const int end = positions[row] + 1;
      Floats scores(end / ratio);
      for (int i = 0; i < Count(scores) * kHeads; ++i) {
        const float* query = &queries[(row * kHeads + i % kHeads) * kCols];
        scores[i / kHeads] +=
            std::max(std::inner_product(query, query + kCols, entry(i / kHeads).data(), 0.0F), 0.0F);
      }
      std::vector<int> best(scores.size());
      std::iota(best.begin(), best.end(), 0);
      std::ranges::stable_sort(best, std::greater(), [&](int index) { return scores[index]; });
      best.resize(std::min(Count(best), kMost));
      std::ranges::sort(best);
      EXPECT_EQ(GetArray(compressed.selection.positions.Slice(row * kMost, Count(best))), best);

      std::vector<Floats> in_groups;
      std::vector<Floats> in_both;
      for (int p = 0; p < end; ++p) {
        if (p / ratio == end / ratio || std::ranges::binary_search(best, p / ratio))
          in_groups.push_back(token(p));
        if (p >= end - kWindow) in_both.push_back(token(p));
      }
      const int in_window = Count(in_both);
      for (const int index : best) in_both.push_back(entry(index));
      const int head = row % kHeads;
      const int at = (row * kHeads + head) * kCols;
      const Floats query = Slice(queries, at, kCols);
      const bool in_bf16 = AttendsInBF16(GetParam());
      const auto of_group = [&](int i) { return in_groups[i]; };
      EXPECT_TRUE(Near(Slice(Get(of_groups), at, kCols),
                       PlainAttention(query, 0, Count(in_groups) - 1, of_group, of_group, in_bf16)));
      // Numbered so that the second call's keys start a span, as they do in that call.
      const int first = 256 - in_window;
      const auto of_either = [&](int i) { return in_both[std::max(i - first, 0)]; };
      EXPECT_TRUE(Near(Slice(Get(of_both), at, kCols),
                       PlainAttention(query, first, first + Count(in_both) - 1, of_either, of_either, in_bf16,
                                      std::exp(sinks[head]))));
    }
  }
}

TEST_P(DeviceTest, SelectionFindsTheFewBestOfManyPositions) {
  constexpr int kKeys = 5003;
  Floats keys = Random(kKeys, 9);
  for (float& key : keys) key = std::round(key);
  std::vector<int> slots(kKeys);
  std::iota(slots.begin(), slots.end(), 0);
  const KvCache cache{Zeros(RoundUp(kKeys, kPageTokens), 1, storage()), 1, 1, 0, 1};
  device().StoreInCache(Put(keys, 1), PutArray(slots), cache, 0);
  for (const int most : {1, 9, 300, 4000}) {
    const Selection selection{PutArray(std::vector<int>(most)), most};
    device().SelectPositions({Put({1}, 1), Put({1}, 1)},
                             {PutArray<AttentionSegment>({{0, 1, kKeys - 1, 0}}), PutArray(slots), cache},
                             selection);
    std::vector<int> best = slots;
    std::ranges::stable_sort(best, std::greater(), [&](int key) { return std::max(keys[key], 0.0F); });
    best.resize(most);
    std::ranges::sort(best);
    EXPECT_EQ(GetArray(selection.positions), best);
  }
}

}  // namespace
}  // namespace moiety::test
