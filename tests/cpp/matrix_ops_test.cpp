#include <cmath>
#include <numeric>

#include "device_test.h"

namespace moiety::test {
namespace {

constexpr DType kFormats[] = {DType::kF32, DType::kF16, DType::kBF16, DType::kF8E4M3, DType::kI8};

TEST_P(DeviceTest, LinearMatchesAPlainLoopWithTheSameBitsForAnyRowCount) {
  for (const DType format : kFormats) {
    for (const auto& [outputs, inputs] : {std::pair{3, 1}, {64, 128}, {117, 205}}) {
      SCOPED_TRACE(testing::Message() << Name(format) << " " << outputs << "x" << inputs);
      const TestMatrix weights = RandomMatrix(format, outputs, inputs);
      const Floats x = Random(101 * inputs);
      const Tensor rows = Put(x, inputs);
      const Tensor all = Zeros(rows.rows(), outputs);
      device().Linear(rows, weights.packed, all);
      const Floats y = Get(all);
      for (int r = 0; r < rows.rows(); r += 10) {
        EXPECT_TRUE(Near(Slice(y, r * outputs, outputs), Product(weights, Slice(x, r * inputs, inputs))));
      }
      for (int count = 0; count <= 7; ++count) {
        const Tensor some = Zeros(count, outputs);
        device().Linear(rows.Rows(5, count), weights.packed, some);
        EXPECT_EQ(Get(some), Slice(y, 5 * outputs, count * outputs)) << count << " rows";
      }
    }
  }
}

TEST_P(DeviceTest, LinearTakesMoreRowsThanItsScratchHolds) {
  constexpr int kInputs = 16384;
  const TestMatrix weights = RandomMatrix(DType::kBF16, 2, kInputs);
  const Tensor x = Zeros(520, kInputs);
  const Floats last = Random(kInputs);
  device().Upload(last.data(), x.Rows(519, 1));
  const Tensor out = Zeros(520, 2);
  device().Linear(x, weights.packed, out);
  EXPECT_TRUE(Near(Get(out.Rows(519, 1)), Product(weights, last)));
}

TEST_P(DeviceTest, LinearPerHeadReadsAndWritesColumnsOfEachHead) {
  const TestMatrix first = RandomMatrix(DType::kI8, 9, 20);
  const TestMatrix second = RandomMatrix(DType::kI8, 9, 20);
  const Floats x = Random(3 * 2 * 25);
  const Tensor out = Zeros(3, 2 * 11).SplitHeads(2);
  device().LinearPerHead(Put(x, 50).SplitHeads(2).Cols(5, 20),
                         PutArray(std::vector{first.packed, second.packed}), out.Cols(0, 9));
  const Floats y = Get(out);
  for (int i = 0; i < 6; ++i) {
    EXPECT_TRUE(Near(Slice(y, i * 11, 9), Product(i % 2 == 0 ? first : second, Slice(x, i * 25 + 5, 20))));
    EXPECT_EQ(Slice(y, i * 11 + 9, 2), Floats(2));
  }
}

TEST_P(DeviceTest, EmbedReadsRowsBackExactly) {
  for (const DType format : kFormats) {
    const TestMatrix table = RandomMatrix(format, 40, 77);
    const Tensor out = Put(Random(4 * 77), 77);
    device().Embed(table.packed, /*first_token=*/10, PutArray(std::vector{49, 13, 9, 50}), 1, out);
    EXPECT_EQ(Get(out.Rows(2, 2)), Floats(2 * 77));
    EXPECT_EQ(Get(out.Rows(0, 1)), Slice(table.values, 39 * 77, 77)) << Name(format);
    EXPECT_EQ(Get(out.Rows(1, 1)), Slice(table.values, 3 * 77, 77)) << Name(format);
  }
}

TEST_P(DeviceTest, GroupedFfnMatchesAPlainLoopAndDenseFfn) {
  constexpr int kHidden = 70;
  constexpr int kWidths[] = {150, 5, 83, 128};
  constexpr int kEntries = 104;
  const std::vector<int> offsets = {0, 1, 1, 101, kEntries};
  for (const DType format : kFormats) {
    SCOPED_TRACE(Name(format));
    std::vector<TestMatrix> matrices;
    std::vector<Ffn> ffns;
    for (int e = 0; e + 1 < Count(offsets); ++e) {
      const auto add = [&](int rows, int cols) {
        return matrices.emplace_back(RandomMatrix(format, rows, cols)).packed;
      };
      ffns.push_back({add(kWidths[e], kHidden), add(kWidths[e], kHidden), add(kHidden, kWidths[e])});
    }
    const Floats x = Stored(Random(2 * 9 * kHidden, 3));
    const std::vector inputs = {Put(Slice(x, 0, 9 * kHidden), kHidden, storage()),
                                Put(Slice(x, 9 * kHidden, 9 * kHidden), kHidden, storage())};
    std::vector<RowRef> sources(kEntries);
    for (RowRef& source : sources) source = {RandomBelow(2), RandomBelow(9)};
    std::vector<int> targets(kEntries);
    std::iota(targets.rbegin(), targets.rend(), 0);
    const Tensor out = Zeros(kEntries, kHidden, storage());
    device().GroupedFfn(inputs, {PutArray(offsets), PutArray(sources), PutArray(targets)}, PutArray(ffns),
                        out);

    for (const auto& [entry, e] : {std::pair{0, 0}, {1, 2}, {60, 2}, {100, 2}, {103, 3}}) {
      const Floats row = Slice(x, (sources[entry].tensor * 9 + sources[entry].row) * kHidden, kHidden);
      Floats hidden = Product(matrices[3 * e], row);
      const Floats up = Product(matrices[3 * e + 1], row);
      for (int i = 0; i < kWidths[e]; ++i) hidden[i] *= up[i] / (1 + std::exp(-hidden[i]));
      const Tensor dense = Zeros(1, kHidden);
      device().DenseFfn(Put(row, kHidden), ffns[e], dense);
      EXPECT_TRUE(Near(Get(dense), Product(matrices[3 * e + 2], hidden)));
      EXPECT_EQ(Get(out.Rows(targets[entry], 1)), Stored(Get(dense)));
    }
  }
}

}  // namespace
}  // namespace moiety::test
