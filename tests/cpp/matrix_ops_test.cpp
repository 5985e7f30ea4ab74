// Conformance tests of the GEMMs, the embedding lookup and the FFNs, in every weight format.

#include <cmath>
#include <numbers>
#include <numeric>

#include "checkpoint/block_types.h"
#include "device_test.h"
#include "ops/panel.h"

namespace moiety::test {
namespace {

const MatrixLayout kFormats[] = {
    {Encoding::kF32},
    {Encoding::kF16},
    {Encoding::kBF16},
    {.encoding = Encoding::kFp8, .group_cols = 128},
    {.encoding = Encoding::kInt8, .group_cols = 32, .scale_type = DType::kF16, .has_zeros = true},
    QuantizedLayout(Encoding::kInt8),
    QuantizedLayout(Encoding::kInt8, InputRounding::kFine),
    QuantizedLayout(Encoding::kInt4),
    {.encoding = Encoding::kInt4, .group_cols = 128, .scale_type = DType::kF16, .has_zeros = true},
    {.encoding = Encoding::kFp4, .group_cols = 32, .scale_type = DType::kBF16},
};

// Returns the formats above, the others of quantisation at load, NVFP4, and GGUF's.
std::vector<MatrixLayout> AllFormats() {
  std::vector<MatrixLayout> formats(std::begin(kFormats), std::end(kFormats));
  for (const Encoding encoding : {Encoding::kInt6, Encoding::kInt5, Encoding::kNormal3})
    formats.push_back(QuantizedLayout(encoding));
  formats.push_back(
      {.encoding = Encoding::kFp4, .group_cols = 64, .sub_scales = SubScales::kE4M3, .subgroup_cols = 16});
  for (const BlockType& type : BlockTypes()) formats.push_back(type.layout);
  return formats;
}

// Rounds values to few bits, so that sums are exact in any order: a rotation then rounds as the plain loop's
// does.
Floats OnAGrid(Floats values) {
  for (float& value : values) value = std::round(value * 4096) / 4096;
  return values;
}

TEST_P(DeviceTest, LinearMatchesAPlainLoopWithTheSameBitsForAnyRowCount) {
  for (const MatrixLayout& format : AllFormats()) {
    for (const auto& [outputs, inputs] : {std::pair{3, 1}, {64, 128}, {85, 205}, {17, 300}}) {
      if (inputs > kMaxSubdividedCols && !format.has_subgroups()) continue;
      SCOPED_TRACE(testing::Message() << Name(format.encoding) << " " << outputs << "x" << inputs);
      TestMatrix weights = RandomMatrix(format, outputs, inputs);
      weights.packed.rounding = inputs == 128 ? InputRounding::kFine : InputRounding::kFast;
      const Floats x = OnAGrid(Random((inputs == 205 ? 101 : 26) * inputs));
      const Tensor rows = Put(x, inputs);
      const Tensor all = Zeros(rows.rows(), outputs);
      device().Linear(rows, weights.packed, all);
      const Floats y = Get(all);
      for (int r = 0; r < rows.rows(); r += 25) {
        EXPECT_TRUE(Near(Slice(y, r * outputs, outputs), Product(weights, Slice(x, r * inputs, inputs))));
      }
      // With AMX, this compares its sums, in `y`, with those of VNNI.
      for (const int count : {0, 1, 2, 3, 4, 5, 6, 7, 13}) {
        const Tensor some = all.FirstRows(count);
        device().Linear(rows.Rows(5, count), weights.packed, some);
        EXPECT_EQ(Get(some), Slice(y, 5 * outputs, count * outputs)) << count << " rows";
      }
    }
  }
}

// The rows are so long that a GPU goes all the way round each of its rings of buffers.
TEST_P(DeviceTest, LinearSumsLongRowsAlikeForFewInputsAndForMany) {
  constexpr int kInputs = 57 * 64;
  constexpr int kOutputs = kPanelRows;
  std::vector<MatrixLayout> formats = AllFormats();
  // MXFP8, symmetric int8, int4 with small groups, and NVFP4 that is cut within a group.
  formats.insert(
      formats.end(),
      {{.encoding = Encoding::kFp8, .group_cols = 32, .scale_type = DType::kBF16},
       {.encoding = Encoding::kInt8},
       {.encoding = Encoding::kInt4, .group_cols = 32, .has_zeros = true},
       {.encoding = Encoding::kFp4, .group_cols = 32, .sub_scales = SubScales::kE4M3, .subgroup_cols = 16}});
  const int count = GetParam().precision == Precision::kAuto ? 17 : 2;
  const Floats x = OnAGrid(Random(count * kInputs));
  const Tensor rows = Put(x, kInputs);
  for (const MatrixLayout& format : formats) {
    SCOPED_TRACE(testing::Message() << Name(format.encoding) << " in groups of " << format.scaled_cols());
    const TestMatrix weights = RandomMatrix(format, kOutputs, kInputs);
    const Tensor all = Zeros(count, kOutputs);
    const Tensor one = Zeros(1, kOutputs);
    device().Linear(rows, weights.packed, all);
    device().Linear(rows.Rows(1, 1), weights.packed, one);
    EXPECT_TRUE(Near(Get(one), Product(weights, Slice(x, kInputs, kInputs))));
    EXPECT_EQ(Get(one), Get(all.Rows(1, 1)));
  }
}

TEST_P(DeviceTest, LinearSumsTheLargestCodesWithoutOverflow) {
  for (const MatrixLayout& format : AllFormats()) {
    for (const float sign : {1.0F, -1.0F}) {
      if (!IsInteger(format.encoding)) continue;
      MatrixLayout layout = format.Sized(kPanelRows, 128);
      layout.rotated = false;
      PanelRows panel;
      panel.Reset(layout);
      Floats expected;
      for (int row = 0; row < kPanelRows; ++row) {
        // Every code of up to 4 bits, and both ends of wider ones.
        const int top = (1 << BitsOf(layout.encoding)) - 1;
        const int code = top < kPanelRows ? row & top : row % 2 * top;
        std::fill_n(panel[row].codes, 128, code);
        std::fill_n(panel[row].scales, layout.groups(), 1);
        std::fill_n(panel[row].zeros, layout.groups(), top - code);
        std::fill_n(panel[row].sub_scales, layout.groups() * layout.subgroups_per_group(), 1);
        Floats weights(128);
        panel[row].Dequantize(layout, 128, weights.data());
        expected.push_back(sign * 128 * weights[0]);
      }
      std::vector<std::byte> packed(layout.bytes());
      panel.Pack(packed.data());
      for (const InputRounding rounding : {InputRounding::kFast, InputRounding::kFine}) {
        const Tensor out = Zeros(1, kPanelRows);
        device().Linear(Put(Floats(128, sign), 128), {layout, PutArray(packed), rounding}, out);
        EXPECT_TRUE(Near(Get(out), expected)) << Name(layout.encoding);
      }
    }
  }
}

TEST_P(DeviceTest, LinearOrdersScalesAndRoundsItsInputsAndAddsABias) {
  constexpr int kInputs = 150;
  for (const InputRounding rounding : {InputRounding::kFast, InputRounding::kNone, InputRounding::kFp8}) {
    for (const MatrixLayout& format : {kFormats[3], kFormats[8]}) {
      TestMatrix weights = RandomMatrix(format, 20, 200);
      std::vector<int> order(200);
      for (int& col : order) col = RandomBelow(kInputs + 1) - 1;
      weights.packed = {weights.packed,  weights.packed.data,   rounding,
                        PutArray(order), PutArray(Random(200)), PutArray(Random(20))};
      const Floats x = Random(kInputs);
      const Tensor out = Zeros(1, 20);
      device().Linear(Put(x, kInputs), weights.packed, out);
      EXPECT_TRUE(Near(Get(out), Product(weights, x)));
    }
  }
}

TEST_P(DeviceTest, LinearTakesMoreRowsThanItsScratchHolds) {
  constexpr int kInputs = 16384;
  const TestMatrix weights = RandomMatrix({Encoding::kF16}, 2, kInputs);
  const Tensor x = Zeros(520, kInputs);
  const Floats last = Random(kInputs);
  device().Upload(last.data(), x.Rows(519, 1));
  const Tensor out = Zeros(520, 2);
  device().Linear(x, weights.packed, out);
  EXPECT_TRUE(Near(Get(out.Rows(519, 1)), Product(weights, last)));
}

TEST_P(DeviceTest, LinearPerHeadReadsAndWritesColumnsOfEachHead) {
  const TestMatrix first = RandomMatrix({Encoding::kInt8}, 9, 20);
  const TestMatrix second = RandomMatrix({Encoding::kInt8}, 9, 20);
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

TEST_P(DeviceTest, EmbedReadsRowsBack) {
  for (const MatrixLayout& format : AllFormats()) {
    const TestMatrix table = RandomMatrix(format, 40, 77);
    const Floats values = format.rotated ? Rotated(table.values) : table.values;
    const int stride = table.packed.padded_cols();
    const Tensor out = Put(Random(4 * 77), 77);
    device().Embed(table.packed, /*first_token=*/10, PutArray(std::vector{49, 13, 9, 50}), 1, out);
    EXPECT_EQ(Get(out.Rows(2, 2)), Floats(2 * 77));
    EXPECT_EQ(Get(out.Rows(0, 1)), Slice(values, 39 * stride, 77)) << Name(format.encoding);
    EXPECT_EQ(Get(out.Rows(1, 1)), Slice(values, 3 * stride, 77)) << Name(format.encoding);
  }
}

// The FFN's matrices only pick columns, so its output is the activation itself.
TEST_P(DeviceTest, ActivationsFollowTheirFormulas) {
  const auto picking = [&](int first, int cols) {
    const MatrixLayout layout{Encoding::kF32, kPanelRows, cols};
    PanelRows panel;
    panel.Reset(layout);
    for (int row = 0; row < kPanelRows; ++row) reinterpret_cast<float*>(panel.codes(row))[first + row] = 1;
    std::vector<std::byte> packed(layout.bytes());
    panel.Pack(packed.data());
    return Matrix{layout, PutArray(packed)};
  };
  using Function = Activation::Function;
  const Floats x = Random(32, 2);
  for (const Activation& activation :
       {Activation{}, {Function::kSilu, 1.702F, 1.5F, 1}, {Function::kGelu}, {Function::kGeluTanh}}) {
    const auto f = [&](double z) {
      if (activation.function == Function::kSilu) return z / (1 + std::exp(-activation.alpha * z));
      if (activation.function == Function::kGelu) return z * (1 + std::erf(z / std::sqrt(2))) / 2;
      return z * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (z + 0.044715 * z * z * z))) / 2;
    };
    for (const bool gated : {true, false}) {
      Floats expected;
      for (int i = 0; i < 16; ++i) {
        const float linear =
            std::clamp(x[16 + i], -activation.limit, activation.limit) + activation.up_offset;
        expected.push_back(gated ? f(std::min(x[i], activation.limit)) * linear : f(x[16 + i]));
      }
      const Tensor out = Zeros(1, 16);
      device().DenseFfn(
          Put(x, 32), {gated ? picking(0, 32) : Matrix(), picking(16, 32), picking(0, 16), activation}, out);
      EXPECT_TRUE(Near(Get(out), expected, 1e-6));
    }
  }
}

TEST_P(DeviceTest, GroupedFfnMatchesAPlainLoopAndDenseFfn) {
  constexpr int kHidden = 70;
  constexpr int kWidths[] = {150, 5, 19, 128, 0};
  constexpr int kEntries = 105;
  const std::vector<int> offsets = {0, 1, 1, 101, 104, kEntries};
  const std::vector<MatrixLayout> formats = AllFormats();
  for (int f = 0; f < Count(formats); f += f < Count(kFormats) ? 1 : 3) {
    SCOPED_TRACE(f);
    std::vector<TestMatrix> matrices;
    std::vector<Ffn> ffns;
    for (int e = 0; e + 1 < Count(offsets); ++e) {
      // The last experts mix formats, so that gate and up cannot share their inputs.
      const auto add = [&](int rows, int cols) {
        const int shift = e >= 3 ? Count(matrices) : 0;
        return matrices.emplace_back(RandomMatrix(formats[(f + shift) % Count(formats)], rows, cols)).packed;
      };
      ffns.push_back({add(kWidths[e], kHidden), add(kWidths[e], kHidden), add(kHidden, kWidths[e])});
    }
    const Floats x = Stored(OnAGrid(Random(2 * 9 * kHidden, 3)));
    const std::vector inputs = {Put(Slice(x, 0, 9 * kHidden), kHidden, storage()),
                                Put(Slice(x, 9 * kHidden, 9 * kHidden), kHidden, storage())};
    std::vector<RowRef> sources(kEntries);
    for (RowRef& source : sources) source = {RandomBelow(2), RandomBelow(9)};
    std::vector<int> targets(kEntries);
    std::iota(targets.rbegin(), targets.rend(), 0);
    const Tensor out = Put(Random(kEntries * kHidden), kHidden, storage());
    device().GroupedFfn(inputs, {PutArray(offsets), PutArray(sources), PutArray(targets)}, PutArray(ffns),
                        out, {});
    EXPECT_EQ(Get(out.Rows(targets.back(), 1)), Floats(kHidden));

    // The last four entries alone are short groups. They run with a dense FFN, on so many threads that the
    // strips are narrow.
    UseThreads(f % 2 == 0 ? 7 : 64);
    const Tensor again = Zeros(kEntries, kHidden, storage());
    const Tensor beside = Zeros(1, kHidden);
    device().GroupedFfn(inputs,
                        {PutArray(std::vector{0, 0, 0, 0, 3, 4}), PutArray(sources).Slice(101, 4),
                         PutArray(targets).Slice(101, 4)},
                        PutArray(ffns), again,
                        {ffns.data(), inputs[sources[0].tensor].Rows(sources[0].row, 1), beside});
    EXPECT_EQ(Get(again.FirstRows(4)), Get(out.FirstRows(4)));
    EXPECT_EQ(Stored(Get(beside)), Get(out.Rows(targets[0], 1)));
    UseThreads(2);

    int close = 0;
    for (const auto& [entry, e] : {std::pair{0, 0}, {1, 2}, {60, 2}, {100, 2}, {103, 3}}) {
      const Floats row = Slice(x, (sources[entry].tensor * 9 + sources[entry].row) * kHidden, kHidden);
      Floats hidden = Product(matrices[3 * e], row);
      const Floats up = Product(matrices[3 * e + 1], row);
      for (int i = 0; i < kWidths[e]; ++i) hidden[i] *= up[i] / (1 + std::exp(-hidden[i]));
      const Tensor dense = Zeros(1, kHidden);
      device().DenseFfn(Put(row, kHidden), ffns[e], dense);
      const Floats expected = Product(matrices[3 * e + 2], hidden);
      // Now and then a hidden value lies so near a step of its rounding that its last bit decides.
      close += Near(Get(dense), expected) ? 1 : 0;
      EXPECT_TRUE(Near(Get(dense), expected, 5e-3));
      EXPECT_EQ(Get(out.Rows(targets[entry], 1)), Stored(Get(dense)));
    }
    EXPECT_GE(close, 4);
  }
}

}  // namespace
}  // namespace moiety::test
