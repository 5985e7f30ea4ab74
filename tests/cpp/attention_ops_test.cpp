#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "device_test.h"

namespace moiety::test {
namespace {

constexpr int kLength = 560;  // Three spans, and more queries than one expansion serves.
constexpr int kPages = kLength / kPageTokens;
constexpr float kScale = 0.4F;

// The pages in reverse, so that a position is never its own slot.
std::vector<int> PageTable() {
  std::vector<int> pages(kPages);
  std::iota(pages.rbegin(), pages.rend(), 0);
  return pages;
}

std::vector<int> Slots() {
  const std::vector<int> pages = PageTable();
  std::vector<int> slots(kLength);
  for (int p = 0; p < kLength; ++p) slots[p] = pages[p / kPageTokens] * kPageTokens + p % kPageTokens;
  return slots;
}

using RowAt = std::function<Floats(int position)>;

Floats PlainAttention(const Floats& query, int first, int last, const RowAt& key, const RowAt& value) {
  std::vector<double> sum(value(0).size());
  double total = 0;
  for (int p = first; p <= last; ++p) {
    const double weight =
        std::exp(kScale * std::inner_product(query.begin(), query.end(), key(p).data(), 0.0));
    const Floats row = value(p);
    for (int i = 0; i < Count(sum); ++i) sum[i] += weight * row[i];
    total += weight;
  }
  Floats out(sum.size());
  std::ranges::transform(sum, out.begin(), [&](double x) { return static_cast<float>(x / total); });
  return out;
}

// The sequence in pieces of every kind: long, short, and single positions at and beside a span's edge.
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
  constexpr int kCols = 11;
  const Floats rows = Stored(Random(kLength * 2 * 2 * kCols));
  const Floats queries = Random(kLength * kHeads * kCols);
  const Tensor q = Put(queries, kHeads * kCols).SplitHeads(kHeads);
  const KvCache cache{Zeros(kLength * 2, 2 * kCols, storage()), 2, kCols, kCols, kCols};
  device().StoreInCache(Put(rows, 4 * kCols).SplitHeads(2), PutArray(Slots()), cache, 0);

  for (const int window : {0, 37}) {
    AttentionArgs args{PutArray<AttentionSegment>({{0, kLength, 0, 0}}), PutArray(PageTable()), cache, kScale,
                       window};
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
        EXPECT_TRUE(Near(Slice(out, index, kCols),
                         PlainAttention(Slice(queries, index, kCols), first, p, part(0), part(kCols))));
      }
    }
    // With several threads, a short piece has its spans computed in parallel.
    for (const int threads : {1, 3}) {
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

TEST_P(DeviceTest, ExpandedAttentionMatchesAPlainLoopWithTheSameBitsForAnyCut) {
  constexpr int kLatent = 21;
  constexpr int kRope = 4;
  constexpr int kKey = 13 + kRope;
  constexpr int kValue = 18;
  const Floats rows = Stored(Random(kLength * (kLatent + kRope)));
  const Floats queries = Random(kLength * 2 * kKey);
  const Tensor q = Put(queries, 2 * kKey).SplitHeads(2);
  const KvCache cache{Zeros(kLength, kLatent + kRope, storage()), 1, kLatent + kRope, 0, kLatent};
  device().StoreInCache(Put(rows, kLatent + kRope), PutArray(Slots()), cache, 0);

  for (const DType format : {DType::kBF16, DType::kI8}) {
    const TestMatrix to_key = RandomMatrix(format, kKey - kRope, kLatent);
    const TestMatrix to_value = RandomMatrix(format, kValue, kLatent);
    const LatentExpansion expansion{
        PutArray(std::vector{RandomMatrix(format, kKey - kRope, kLatent).packed, to_key.packed}),
        PutArray(std::vector{RandomMatrix(format, kValue, kLatent).packed, to_value.packed})};
    const auto attend = [&](const std::vector<AttentionSegment>& segments) {
      const Tensor out = Zeros(kLength, 2 * kValue).SplitHeads(2);
      device().ExpandedAttention(q, {PutArray(segments), PutArray(PageTable()), cache, kScale}, expansion,
                                 out);
      return Get(out);
    };
    const Floats out = attend({{0, kLength, 0, 0}});
    EXPECT_EQ(attend(Pieces()), out);

    const auto latent = [&](int at) { return Slice(rows, at * (kLatent + kRope), kLatent); };
    const auto key = [&](int at) {
      Floats row = Product(to_key, latent(at));
      for (const float rotated : Slice(rows, at * (kLatent + kRope) + kLatent, kRope)) row.push_back(rotated);
      return row;
    };
    const auto value = [&](int at) { return Product(to_value, latent(at)); };
    for (const int p : {0, 256, 559}) {
      const Floats expected = PlainAttention(Slice(queries, (p * 2 + 1) * kKey, kKey), 0, p, key, value);
      EXPECT_TRUE(Near(Slice(out, (p * 2 + 1) * kValue, kValue), expected));
    }
  }
}

}  // namespace
}  // namespace moiety::test
