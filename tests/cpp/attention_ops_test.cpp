// Conformance tests of attention: paged, and MLA's expanded form.

#include "attention_test.h"
#include "ops/cpu/cpu_device.h"

namespace moiety::test {
namespace {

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

TEST_P(DeviceTest, PagedAttentionKeepsFloat32sPrecisionOverALongContext) {
  constexpr int kKeys = 80 * 256;
  constexpr int kCols = 8;
  Floats rows = Random(kKeys * kCols);
  // With values of one sign, the errors of truncated sums add up.
  for (float& value : rows) value = std::abs(value);
  std::vector<int> pages(kKeys / kPageTokens);
  std::iota(pages.begin(), pages.end(), 0);
  const KvCache cache{Put(rows, kCols), 1, kCols, 0, kCols};
  const Floats query = Random(kCols);
  const auto row = [&](int at) { return Slice(rows, at * kCols, kCols); };
  const Tensor out = Zeros(1, kCols);
  device().PagedAttention(
      Put(query, kCols), {PutArray<AttentionSegment>({{0, 1, kKeys - 1, 0}}), PutArray(pages), cache, kScale},
      out);
  EXPECT_TRUE(Near(Get(out), PlainAttention(query, 0, kKeys - 1, row, row)));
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
