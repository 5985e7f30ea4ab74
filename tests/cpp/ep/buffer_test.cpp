// Tests of Buffer and RawBuffer, for the sanitizers. tests/python checks every layout and type in detail.

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <utility>

#include "base/arithmetic.h"
#include "ep/thread_ranks.h"
#include "helpers.h"
#include "moiety/ep.h"

namespace moiety::test {
namespace {

using namespace ep;

constexpr int kMaxTokens = 6;
constexpr std::int64_t kMessageBytes = 4 << 20;

class BufferTest : public ThreadRanks {};

template <class T>
Bytes BytesOf(std::vector<T>& values) {
  return std::as_writable_bytes(std::span(values));
}

// One rank's tokens, and arrays for all that it receives. Values are small integers, so sums are exact.
struct TestBatch {
  TestBatch(const Group& group, Order order, int seed) : rank(group.rank), active(group.size, 1) {
    std::mt19937 common(seed);
    const auto up_to = [&](int most) { return 1 + static_cast<int>(common() % most); };
    shape = {order, Element::kF32, up_to(700), up_to(3 * group.size), up_to(4), kMaxTokens};
    local = CeilDiv(shape.experts, group.size);
    std::mt19937 own(seed * 10 + rank);
    tokens = static_cast<int>(own() % (kMaxTokens + 1));
    for (int i = 0; i < tokens * shape.hidden; ++i) x.push_back(static_cast<float>(own() % 100));
    for (int i = 0; i < tokens * shape.top_k; ++i)
      ids.push_back(static_cast<int>(own() % (shape.experts + 1)) - 1);
    weights.assign(ids.size(), 2);
    sources.resize(group.size * kMaxTokens * (order == Order::kByExpert ? local : 1));
    rows.resize(sources.size() * shape.hidden);
    row_ids.resize(order == Order::kByRank ? sources.size() * shape.top_k : 0);
    out.resize(x.size());
  }

  void Start(Buffer& buffer) {
    dispatch = buffer.StartDispatch(
        shape, {.count = tokens, .rows = BytesOf(x), .expert_ids = ids, .borrow_rows = rank % 2 == 1},
        {active});
  }

  // Expert e multiplies its rows by e + 1. With kByRank, this rank applies the weights too.
  void Compute(Buffer& buffer, bool in_place) {
    buffer.FinishDispatch(dispatch, {BytesOf(rows), {}, sources, row_ids}, {active});
    Results results{Element::kF32, shape.hidden, BytesOf(rows), /*borrow_rows=*/rank % 2 == 0, BytesOf(out)};
    for (int row = 0; row < Count(sources); ++row) {
      std::int64_t gain =
          shape.order == Order::kByExpert ? rank * local + row / (Count(sources) / local) + 1 : 0;
      for (int slot = 0; shape.order == Order::kByRank && slot < shape.top_k; ++slot) {
        if (const auto id = row_ids[row * shape.top_k + slot]; id >= 0) gain += 2 * (rank * local + id + 1);
      }
      for (int col = 0; col < shape.hidden; ++col) rows[row * shape.hidden + col] *= static_cast<float>(gain);
    }
    if (shape.order == Order::kByExpert) {
      results.expert_ids = ids;
      results.weights = weights;
      if (in_place) {
        const Bytes lent = buffer.NextResults(dispatch, Element::kF32, shape.hidden, {active}).bytes;
        std::ranges::copy(results.rows, lent.begin());
        results.rows = lent;
      }
    }
    combine = buffer.StartCombine(dispatch, results, {active});
  }

  std::vector<float> Expected() const {
    std::vector<float> expected = x;
    for (int i = 0; i < Count(x); ++i) {
      const auto slots = ids.begin() + i / shape.hidden * shape.top_k;
      expected[i] *=
          static_cast<float>(2 * std::reduce(slots, slots + shape.top_k, std::int64_t{shape.top_k}));
    }
    return expected;
  }

  int rank;
  std::vector<std::int32_t> active;
  DispatchShape shape;
  int local = 0;
  int tokens = 0;
  std::vector<float> x, weights, rows, out;
  std::vector<std::int64_t> ids, row_ids;
  std::vector<std::int32_t> sources;
  Dispatch dispatch;
  Combine combine;
};

TEST_P(BufferTest, TwoOverlappingBatchesMatchAPlainLoop) {
  for (const int size : {1, 2, 5}) {
    Run(size, [](const Group& group) {
      Buffer buffer(group, kMessageBytes);
      for (int seed = 0; seed < 20; ++seed) {
        std::array batches = {TestBatch(group, Order::kByExpert, seed),
                              TestBatch(group, Order::kByRank, seed + 100)};
        for (TestBatch& batch : batches) batch.Start(buffer);
        for (TestBatch& batch : batches) batch.Compute(buffer, /*in_place=*/seed % 2 == 0);
        for (TestBatch& batch : batches) {
          buffer.FinishCombine(batch.combine, {batch.active});
          EXPECT_EQ(batch.out, batch.Expected()) << "seed " << seed;
        }
        if (seed == 10) buffer.UpdateMembers();
      }
    });
  }
}

TEST_P(BufferTest, ExpandedRowsOfRanksThatConnectLaterMatchAPlainLoop) {
  Run(2, [](const Group& group) {
    Buffer buffer(group.rank, group.size, kMessageBytes);
    for (int seed = 0; seed < 12; ++seed) {
      if (seed % 6 == 0) {
        buffer.Disconnect(1 - group.rank);
        buffer.Connect(1 - group.rank, group);
      }
      TestBatch batch(group, Order::kExpanded, seed);
      const int hidden = batch.shape.hidden;
      const int alignment = batch.shape.alignment = 1 + seed % 3;
      batch.rows.resize((batch.sources.size() * batch.shape.top_k + batch.local * alignment) * hidden);
      batch.row_ids.resize(batch.sources.size() * batch.shape.top_k);
      batch.Start(buffer);
      buffer.FinishDispatch(batch.dispatch, {BytesOf(batch.rows), {}, batch.sources, batch.row_ids},
                            {batch.active});
      const std::span counts = batch.dispatch.expert_rows();
      for (int expert = 0, row = 0; expert < batch.local; ++expert, row = RoundUp(row, alignment)) {
        const int first = std::exchange(row, row + counts[2 * expert] + counts[2 * expert + 1]);
        const auto gain = static_cast<float>(2 * (group.rank * batch.local + expert + 1));
        for (int i = first * hidden; i < row * hidden; ++i) batch.rows[i] *= gain;
      }
      Results results{Element::kF32, hidden, BytesOf(batch.rows), /*borrow_rows=*/true, BytesOf(batch.out)};
      results.reduction = static_cast<Reduction>(seed / 3 % 3);
      buffer.FinishCombine(buffer.StartCombine(batch.dispatch, results, {batch.active}), {batch.active});
      EXPECT_EQ(batch.out, batch.Expected()) << "seed " << seed;
    }
  });
}

TEST_P(BufferTest, QuantisesARaggedRowWhileSending) {
  Run(2, [](const Group& group) {
    Buffer buffer(group, kMessageBytes);
    std::vector<std::int32_t> active(2, 1);
    std::vector<float> x(131, -1);
    x[128] = 7;
    x[130] = 0;
    const std::vector<std::int64_t> ids = {1 - group.rank};
    const DispatchShape shape{Order::kByExpert, Element::kF32, 131, 2, 1, 1, Quantize::kFp8PowerOfTwo};
    std::vector<std::uint8_t> codes(2 * 131);
    std::vector<float> scales(2 * 2);
    std::vector<std::int32_t> sources(2);
    buffer.FinishDispatch(buffer.StartDispatch(shape, {1, BytesOf(x), ids}, {active}),
                          {BytesOf(codes), BytesOf(scales), sources}, {active});
    EXPECT_EQ(scales, (std::vector<float>{0x1p-8F, 0, 0x1p-6F, 0}));
    // 7 / 448 is a power of two already. The codes stand for -256; then 448, -64 and 0.
    EXPECT_EQ(std::vector(codes.begin() + 127, codes.begin() + 131),
              (std::vector<std::uint8_t>{0xF8, 0x7E, 0xE8, 0}));
  });
}

TEST_P(BufferTest, AMessageBeyondItsSizeIsRefused) {
  Run(2, [](const Group& group) {
    Buffer buffer(group, 65536);
    TestBatch batch(group, Order::kByRank, 3);
    std::vector<float> wide(32768);
    const auto too_large = [&] {
      buffer.StartDispatch({Order::kByRank, Element::kF32, 32768, 1}, {1, BytesOf(wide)}, {batch.active});
    };
    EXPECT_TRUE(Throws<InvalidArgumentError>(too_large, "64.0 KiB"));
    batch.Start(buffer);
    batch.Compute(buffer, false);
    buffer.FinishCombine(batch.combine, {batch.active});
    EXPECT_EQ(batch.out, batch.Expected());
    EXPECT_TRUE(Throws<InvalidArgumentError>([&] { buffer.FinishCombine(batch.combine, {batch.active}); },
                                             "no longer"));
  });
}

TEST_P(BufferTest, RawRowsMakeTheRoundTrip) {
  Run(3, [](const Group& group) {
    for (int seed = 0; seed < 4; ++seed) {
      TestBatch batch(group, Order::kByExpert, seed);
      const DispatchShape& shape = batch.shape;
      const std::int64_t row_bytes = shape.hidden * sizeof(float);
      RawBuffer buffer(group, {shape.experts, kMaxTokens * shape.top_k, row_bytes, row_bytes});
      const Permutation sorted =
          Permute(BytesOf(batch.x), row_bytes, batch.ids, shape.top_k, shape.experts, buffer.send_rows());
      const std::span counts = buffer.Dispatch(sorted.rows_per_expert, {batch.active});
      const auto* in = reinterpret_cast<const float*>(buffer.received_rows().data());
      auto* out = reinterpret_cast<float*>(buffer.send_results().data());
      for (int i = 0; i < Count(counts); ++i) {
        const int gain = group.rank * batch.local + i / group.size + 1;
        for (int value = 0; value < counts[i] * shape.hidden; ++value)
          *out++ = *in++ * static_cast<float>(gain);
      }
      buffer.Combine({batch.active});
      UnpermuteAndSum(buffer.received_results(), Element::kF32, shape.hidden, sorted.positions, batch.weights,
                      shape.top_k, BytesOf(batch.out));
      EXPECT_EQ(batch.out, batch.Expected());
    }
  });
}

MOIETY_ON_EACH_TRANSPORT(BufferTest);

}  // namespace
}  // namespace moiety::test
