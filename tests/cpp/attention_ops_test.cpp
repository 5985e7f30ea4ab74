// Conformance tests of the attention operations: paged, sparse and MLA's expanded form.

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>

#include "device_test.h"
#include "ops/cpu/cpu_device.h"

namespace moiety::test {
namespace {

constexpr int kLength = 560;  // Three spans.
constexpr int kPages = kLength / kPageTokens;
constexpr float kScale = 0.4F;

// Returns the pages in reverse, so that a position is never its own slot.
std::vector<int> ReversedPages() {
  std::vector<int> pages(kPages);
  std::iota(pages.rbegin(), pages.rend(), 0);
  return pages;
}

std::vector<int> Slots() {
  const std::vector<int> pages = ReversedPages();
  std::vector<int> slots(kLength);
  for (int p = 0; p < kLength; ++p) slots[p] = pages[p / kPageTokens] * kPageTokens + p % kPageTokens;
  return slots;
}

using RowAt = std::function<Floats(int position)>;

Floats AsBF16(Floats values) {
  for (float& value : values) value = FromBF16(ToBF16(value));
  return values;
}

// Reference attention of one query over positions [first, last]. With `in_bf16`, every operand of a product
// is rounded to BF16: a softmax weight relative to the largest in its span of 256 positions.
Floats PlainAttention(const Floats& query, int first, int last, const RowAt& key, const RowAt& value,
                      bool in_bf16 = false, double total = 0) {
  const auto rounded = [&](const Floats& values) { return in_bf16 ? AsBF16(values) : values; };
  const Floats operand = rounded(query);
  std::vector<double> scores(last + 1);
  std::map<int, double> largest;
  for (int p = first; p <= last; ++p) {
    scores[p] = kScale * std::inner_product(operand.begin(), operand.end(), rounded(key(p)).data(), 0.0);
    largest[p / 256] = largest.contains(p / 256) ? std::max(largest[p / 256], scores[p]) : scores[p];
  }
  std::vector<double> sum(value(0).size());
  for (int p = first; p <= last; ++p) {
    const double weight =
        rounded({static_cast<float>(std::exp(scores[p] - largest[p / 256]))})[0] * std::exp(largest[p / 256]);
    const Floats row = rounded(value(p));
    for (int i = 0; i < Count(sum); ++i) sum[i] += weight * row[i];
    total += std::exp(scores[p]);
  }
  Floats out(sum.size());
  std::ranges::transform(sum, out.begin(), [&](double x) { return static_cast<float>(x / total); });
  return out;
}

bool AttendsInBF16(const Backend& backend) {
  return backend.isa >= cpu::Isa::kAvx512Bf16 && backend.precision == Precision::kAuto;
}

// Cuts the sequence into segments of every kind: long, short, and single positions at and beside a span's
// edge.
std::vector<AttentionSegment> Pieces() {
  std::vector<AttentionSegment> pieces;
  int first = 0;
  for (const int end : {1, 20, 255, 256, 257, 500, 519, 559, kLength}) {
    pieces.push_back({first, end - first, first, 0});
    first = end;
  }
  return pieces;
}

TEST_P(DeviceTest, PagedAttentionMatchesAPlainLoopWithTheSameBitsForAnyCut) {
  constexpr int kHeads = 6;
  constexpr int kCols = 10;
  const Floats rows = Stored(Random(kLength * 2 * 2 * kCols));
  const Floats queries = Random(kLength * kHeads * kCols);
  const Tensor q = Put(queries, kHeads * kCols).SplitHeads(kHeads);
  const KvCache cache{Zeros(kLength * 2, 2 * kCols, storage()), 2, kCols, kCols, kCols};
  device().StoreInCache(Put(rows, 4 * kCols).SplitHeads(2), PutArray(Slots()), cache, 0);

  for (const int window : {0, 37}) {
    AttentionArgs args{PutArray<AttentionSegment>({{0, kLength, 0, 0}}), PutArray(ReversedPages()), cache,
                       kScale, window};
    const Tensor whole = Zeros(kLength, kHeads * kCols).SplitHeads(kHeads);
    device().PagedAttention(q, args, whole);
    const Floats out = Get(whole);
    for (const int p : {0, 15, 255, 256, 280, 559}) {
      for (int head = 0; head < kHeads; ++head) {
        const auto part = [&](int offset) {
          return [&, offset](int at) { return Slice(rows, (at * 2 + head / 3) * 2 * kCols + offset, kCols); };
        };
        const int index = (p * kHeads + head) * kCols;
        const int first = window == 0 ? 0 : std::max(0, p + 1 - window);
        EXPECT_TRUE(
            Near(Slice(out, index, kCols), PlainAttention(Slice(queries, index, kCols), first, p, part(0),
                                                          part(kCols), AttendsInBF16(GetParam()))));
      }
    }
    // With several threads, a short piece has its spans computed in parallel.
    for (const int threads : {1, 7, 64}) {
      UseThreads(threads);
      const Tensor cut = Zeros(kLength, kHeads * kCols).SplitHeads(kHeads);
      for (const AttentionSegment& piece : Pieces()) {
        args.segments = PutArray(std::vector{piece});
        device().PagedAttention(q, args, cut);
      }
      EXPECT_EQ(Get(cut), out) << threads << " threads, window " << window;
    }
  }
}

TEST_P(DeviceTest, PagedAttentionTakesSinksAndAScaledFp8Cache) {
  constexpr int kCols = 515;  // More than is packed at a time.
  Floats rows = Random(kLength * 2 * kCols);
  rows[0] = 1000;
  const Floats queries = Random(2 * kCols, 0.1F);
  const Floats sinks = {6, -1};
  const KvCache cache{Zeros(kLength, 2 * kCols, DType::kF8E4M3), 1, kCols, kCols, kCols, 0x1p-6F, 0x1p-3F};
  for (const int col : {0, kCols})
    device().StoreInCache(Put(rows, 2 * kCols).Cols(col, kCols), PutArray(Slots()), cache, col);
  for (int i = 0; i < Count(rows); ++i) {
    const float scale = i / kCols % 2 == 0 ? cache.key_scale : cache.value_scale;
    rows[i] = NearestFp8(rows[i] / scale) * scale;
  }
  const Tensor out = Zeros(1, 2 * kCols).SplitHeads(2);
  device().PagedAttention(Put(queries, 2 * kCols).SplitHeads(2),
                          {PutArray<AttentionSegment>({{0, 1, 300, 0}}), PutArray(ReversedPages()), cache,
                           kScale, 0, Put(sinks, 2)},
                          out);
  const auto part = [&](int offset) {
    return [&, offset](int at) { return Slice(rows, at * 2 * kCols + offset, kCols); };
  };
  for (int head = 0; head < 2; ++head) {
    EXPECT_TRUE(Near(Slice(Get(out), head * kCols, kCols),
                     PlainAttention(Slice(queries, head * kCols, kCols), 0, 300, part(0), part(kCols), false,
                                    std::exp(sinks[head]))));
  }
}

// The heads of a published model.
struct HeadShape {
  int heads;
  int cache_heads;
  int key_cols;
  int value_offset;
  int value_cols;
};

TEST_P(DeviceTest, PagedAttentionTakesRealHeadSizesAndReadsOnlyWhatItSees) {
  constexpr int kFirst = 250;
  constexpr int kRows = 11;
  constexpr int kWindow = 45;
  const std::vector<int> slots = Slots();
  for (const HeadShape& shape : {HeadShape{4, 2, 64, 64, 64},
                                 {7, 1, 128, 128, 128},
                                 {2, 1, 192, 192, 128},
                                 {4, 2, 256, 256, 256},
                                 {2, 1, 512, 512, 512},
                                 {5, 1, 576, 0, 512}}) {
    for (const DType dtype : {storage(), DType::kF8E4M3}) {
      const int cols = std::max(shape.key_cols, shape.value_offset + shape.value_cols);
      const int seen = kWindow + kRows - 1;
      const int first_seen = kFirst + 1 - kWindow;
      Floats rows = Random(seen * shape.cache_heads * cols);
      for (float& value : rows)
        value = dtype == storage() ? FromBF16(ToBF16(value)) : std::round(2 * value) / 2;
      // All ones are a NaN in every type.
      const int cache_rows = kLength * shape.cache_heads;
      const auto poison = PutArray(std::vector(cache_rows * RowBytes(dtype, cols), std::byte{0xFF}));
      const KvCache cache{{poison.address(), dtype, cache_rows, cols},
                          shape.cache_heads,
                          shape.key_cols,
                          shape.value_offset,
                          shape.value_cols};
      device().StoreInCache(Put(rows, shape.cache_heads * cols).SplitHeads(shape.cache_heads),
                            PutArray(slots).Slice(first_seen, seen), cache, 0);
      const Floats queries = Random(kRows * shape.heads * shape.key_cols, 0.1F);
      const Tensor q = Put(queries, shape.heads * shape.key_cols).SplitHeads(shape.heads);
      const auto attend = [&](const std::vector<AttentionSegment>& segments) {
        const Tensor out = Zeros(kRows, shape.heads * shape.value_cols).SplitHeads(shape.heads);
        device().PagedAttention(q, {PutArray(segments), PutArray(ReversedPages()), cache, kScale, kWindow},
                                out);
        return Get(out);
      };
      const Floats out = attend({{0, kRows, kFirst, 0}});
      EXPECT_EQ(attend({{0, 1, kFirst, 0}, {1, 3, kFirst + 1, 0}, {4, kRows - 4, kFirst + 4, 0}}), out);

      for (const int query : {0, kRows * shape.heads / 2, kRows * shape.heads - 1}) {
        const int cache_head = query % shape.heads / (shape.heads / shape.cache_heads);
        const auto part = [&](int offset, int count) {
          return [&, offset, count](int at) {
            return Slice(
                rows, (std::max(at - first_seen, 0) * shape.cache_heads + cache_head) * cols + offset, count);
          };
        };
        const int last = kFirst + query / shape.heads;
        EXPECT_TRUE(
            Near(Slice(out, query * shape.value_cols, shape.value_cols),
                 PlainAttention(Slice(queries, query * shape.key_cols, shape.key_cols), last + 1 - kWindow,
                                last, part(0, shape.key_cols), part(shape.value_offset, shape.value_cols),
                                AttendsInBF16(GetParam()) && dtype == storage())))
            << shape.key_cols << " columns, query " << query;
      }
    }
  }
}

TEST_P(DeviceTest, PagedAttentionMergesManySpans) {
  constexpr int kKeys = 35 * 256;
  constexpr int kCols = 8;
  Floats rows = Random(kKeys * kCols);
  std::ranges::transform(rows, rows.begin(), NearestFp8);
  std::vector<int> slots(kKeys);
  std::iota(slots.begin(), slots.end(), 0);
  const KvCache cache{Zeros(kKeys, kCols, DType::kF8E4M3), 1, kCols, 0, kCols};
  device().StoreInCache(Put(rows, kCols), PutArray(slots), cache, 0);
  const Floats query = Random(kCols);
  const auto row = [&](int at) { return Slice(rows, at * kCols, kCols); };
  for (const int window : {kKeys, 4500, 7950}) {
    const auto attend = [&](int threads) {
      UseThreads(threads);
      const Tensor out = Zeros(1, kCols);
      device().PagedAttention(
          Put(query, kCols),
          {PutArray<AttentionSegment>({{0, 1, kKeys - 1, 0}}), PutArray(slots), cache, kScale, window}, out);
      return Get(out);
    };
    const Floats out = attend(1);
    EXPECT_TRUE(Near(out, PlainAttention(query, kKeys - window, kKeys - 1, row, row)));
    // Each of these cuts the spans into runs of another length.
    for (const int threads : {2, 7, 64}) EXPECT_EQ(attend(threads), out) << threads << " threads";

    // For a prompt, a GPU merges the spans in one block instead of many.
    constexpr int kRows = 12;
    Floats queries = Random((kRows - 1) * kCols);
    queries.insert(queries.end(), query.begin(), query.end());
    const Tensor of_prompt = Zeros(kRows, kCols);
    device().PagedAttention(
        Put(queries, kCols),
        {PutArray<AttentionSegment>({{0, kRows, kKeys - kRows, 0}}), PutArray(slots), cache, kScale, window},
        of_prompt);
    EXPECT_EQ(Get(of_prompt.Rows(kRows - 1, 1)), out);
  }
}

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

TEST_P(DeviceTest, ExpandedAttentionMatchesAPlainLoopWithTheSameBitsForAnyCut) {
  constexpr int kLatent = 21;
  constexpr int kRope = 4;
  constexpr int kKey = 14 + kRope;
  constexpr int kValue = 51;
  const Floats rows = Stored(Random(kLength * (kLatent + kRope)));
  const Floats queries = Random(kLength * 2 * kKey);
  const Tensor q = Put(queries, 2 * kKey).SplitHeads(2);
  const KvCache cache{Zeros(kLength, kLatent + kRope, storage()), 1, kLatent + kRope, 0, kLatent};
  device().StoreInCache(Put(rows, kLatent + kRope), PutArray(Slots()), cache, 0);

  const MatrixLayout bf16{Encoding::kBF16};
  const MatrixLayout int8{Encoding::kInt8};
  // Keys and values that differ in format cannot share staged latents.
  for (const auto& [of_keys, of_values] : {std::pair{bf16, bf16}, {int8, int8}, {bf16, int8}}) {
    const TestMatrix to_key = RandomMatrix(of_keys, kKey - kRope, kLatent);
    const TestMatrix to_value = RandomMatrix(of_values, kValue, kLatent);
    const LatentExpansion expansion{
        PutArray(std::vector{RandomMatrix(of_keys, kKey - kRope, kLatent).packed, to_key.packed}),
        PutArray(std::vector{RandomMatrix(of_values, kValue, kLatent).packed, to_value.packed})};
    const auto attend = [&](const std::vector<AttentionSegment>& segments) {
      const Tensor out = Zeros(kLength, 2 * kValue).SplitHeads(2);
      device().ExpandedAttention(q, {PutArray(segments), PutArray(ReversedPages()), cache, kScale}, expansion,
                                 out);
      return Get(out);
    };
    const Floats out = attend({{0, kLength, 0, 0}});
    EXPECT_EQ(attend(Pieces()), out);
    UseThreads(of_values == bf16 ? 1 : 64);
    EXPECT_EQ(attend({{0, kLength, 0, 0}}), out);

    const auto latent = [&](int at) { return Slice(rows, at * (kLatent + kRope), kLatent); };
    const auto key = [&](int at) {
      Floats row = Product(to_key, latent(at));
      for (const float rotated : Slice(rows, at * (kLatent + kRope) + kLatent, kRope)) row.push_back(rotated);
      return row;
    };
    const auto value = [&](int at) { return Product(to_value, latent(at)); };
    for (const int p : {0, 256, 559}) {
      const Floats expected = PlainAttention(Slice(queries, (p * 2 + 1) * kKey, kKey), 0, p, key, value,
                                             AttendsInBF16(GetParam()));
      EXPECT_TRUE(Near(Slice(out, (p * 2 + 1) * kValue, kValue), expected));
    }
  }
}

// On a GPU, the first size takes one warp and one tile, and the second takes two of each.
TEST_P(DeviceTest, ExpandedAttentionTakesWideHeads) {
  constexpr int kLatent = 32;
  constexpr int kRope = 16;
  constexpr int kRows = 3;
  constexpr int kKeys = 40;
  const Floats rows = Stored(Random(kLength * (kLatent + kRope)));
  const KvCache cache{Zeros(kLength, kLatent + kRope, storage()), 1, kLatent + kRope, 0, kLatent};
  device().StoreInCache(Put(rows, kLatent + kRope), PutArray(Slots()), cache, 0);
  for (const auto& [key_cols, value_cols] : {std::pair{192, 128}, {144, 192}}) {
    const TestMatrix to_key = RandomMatrix({Encoding::kBF16}, key_cols - kRope, kLatent);
    const TestMatrix to_value = RandomMatrix({Encoding::kBF16}, value_cols, kLatent);
    const Floats queries = Random(kRows * key_cols, 0.1F);
    const Tensor out = Zeros(kRows, value_cols);
    device().ExpandedAttention(Put(queries, key_cols),
                               {PutArray<AttentionSegment>({{0, kRows, kKeys - kRows, 0}}),
                                PutArray(ReversedPages()), cache, kScale},
                               {PutArray(std::vector{to_key.packed}), PutArray(std::vector{to_value.packed})},
                               out);
    const auto latent = [&](int at) { return Slice(rows, at * (kLatent + kRope), kLatent); };
    const auto key = [&](int at) {
      Floats row = Product(to_key, latent(at));
      for (const float rotated : Slice(rows, at * (kLatent + kRope) + kLatent, kRope)) row.push_back(rotated);
      return row;
    };
    const auto value = [&](int at) { return Product(to_value, latent(at)); };
    EXPECT_TRUE(
        Near(Get(out.Rows(kRows - 1, 1)), PlainAttention(Slice(queries, (kRows - 1) * key_cols, key_cols), 0,
                                                         kKeys - 1, key, value, AttendsInBF16(GetParam()))));
  }
}

TEST_P(DeviceTest, ExpandedAttentionHasTheSameBitsWhenItsLatentsOverflowTheScratch) {
  if (!GetParam().isa) GTEST_SKIP() << "CUDA has no such scratch";
  constexpr int kLatent = 1024;
  constexpr int kRope = 4;
  constexpr int kCols = 16;
  constexpr int kRows = 80;
  static_assert(kRows * (kLength - kRows) * kLatent > cpu::Context::kSharedScratchBytes);
  const Tensor q = Put(Random(kRows * (kCols + kRope)), kCols + kRope);
  const KvCache cache{Zeros(kLength, kLatent + kRope, storage()), 1, kLatent + kRope, 0, kLatent};
  device().StoreInCache(Put(Random(kLength * (kLatent + kRope)), kLatent + kRope), PutArray(Slots()), cache,
                        0);
  const auto head = [&] {
    return PutArray(std::vector{RandomMatrix({Encoding::kInt8}, kCols, kLatent).packed});
  };
  const LatentExpansion expansion{head(), head()};
  const auto attend = [&](int rows_per_segment) {
    std::vector<AttentionSegment> segments;
    for (int row = 0; row < kRows; row += rows_per_segment)
      segments.push_back({row, rows_per_segment, kLength - kRows + row, 0});
    const Tensor out = Zeros(kRows, kCols);
    device().ExpandedAttention(q, {PutArray(segments), PutArray(ReversedPages()), cache, kScale}, expansion,
                               out);
    return Get(out);
  };
  // Each segment stages all of its context.
  EXPECT_EQ(attend(1), attend(kRows));

  AttentionArgs windowed{PutArray(Pieces()), PutArray(ReversedPages()), cache, kScale};
  windowed.window = 8;
  EXPECT_THROW(device().ExpandedAttention(q, windowed, expansion, Zeros(kRows, kCols)), Error);
}

}  // namespace
}  // namespace moiety::test
