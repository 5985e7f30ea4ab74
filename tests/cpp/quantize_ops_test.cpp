// Tests of the quantisation of weights at load time.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "device_test.h"
#include "ops/cpu/kernels.h"
#include "ops/panel.h"

namespace moiety::test {
namespace {

const MatrixLayout kRoundedFormats[] = {
    QuantizedLayout(Encoding::kFp8),
    QuantizedLayout(Encoding::kInt8),
    QuantizedLayout(Encoding::kInt8, InputRounding::kFine),
    QuantizedLayout(Encoding::kInt4),
    QuantizedLayout(Encoding::kInt4, InputRounding::kFine),
    QuantizedLayout(Encoding::kInt6),
    QuantizedLayout(Encoding::kInt5),
    QuantizedLayout(Encoding::kNormal3),
};

// Returns a panel of weights, quantised and then dequantised. A GPU's weights are quantised by its host.
Floats Quantized(const Backend& backend, const Floats& weights, Encoding from, const MatrixLayout& layout) {
  const MatrixLayout given{from, kPanelRows, layout.cols};
  PanelRows rows;
  rows.Reset(given);
  for (int i = 0; i < Count(weights); ++i) {
    const int bytes = BitsOf(from) / 8;
    const std::uint32_t bits = std::bit_cast<std::uint32_t>(weights[i]) >> (32 - BitsOf(from));
    std::memcpy(rows.codes(i / layout.cols) + i % layout.cols * bytes, &bits, bytes);
  }
  std::vector<std::byte> floats(given.panel_bytes());
  rows.Pack(floats.data());
  std::vector<std::byte> panel(layout.panel_bytes());
  (backend.isa ? cpu::GetQuantizeKernels(*backend.isa).quantize : QuantizePanel)(from, floats.data(), layout,
                                                                                 panel.data());
  Floats values(weights.size());
  for (int row = 0; row < kPanelRows; ++row) UnpackRow(layout, panel.data(), row, &values[row * layout.cols]);
  return values;
}

// The round-to-nearest baseline, with the scale that takes a group's extreme to the end of the range.
Floats PlainlyRounded(Floats values, const MatrixLayout& layout) {
  const Encoding encoding = layout.encoding;
  for (int first = 0; first < Count(values);) {
    const int cols = std::min(layout.group_cols, layout.cols - first % layout.cols);
    const std::span group = std::span(values).subspan(first, cols);
    const float extreme = std::ranges::max(group, {}, [](float value) { return std::abs(value); });
    const float scale = extreme / (encoding == Encoding::kFp8    ? 448
                                   : encoding == Encoding::kInt8 ? 127
                                                                 : -MiddleCode(encoding));
    for (float& value : group) {
      const float steps = value / scale;
      value = scale * (encoding == Encoding::kFp8 ? NearestFp8(steps)
                       : encoding == Encoding::kInt8
                           ? std::nearbyint(steps)
                           : std::min(std::nearbyint(steps), MiddleCode(encoding) - 1.0F));
    }
    first += cols;
  }
  return values;
}

double SquaredDistance(const Floats& a, const Floats& b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                               [](double x, double y) { return (x - y) * (x - y); });
}

TEST_P(DeviceTest, QuantizingLosesLessThanPlainRoundingDoes) {
  for (const MatrixLayout& format : kRoundedFormats) {
    SCOPED_TRACE(testing::Message() << Name(format.encoding) << " in groups of " << format.group_cols);
    const MatrixLayout layout = format.Sized(kPanelRows, 448);
    Floats weights = Random(kPanelRows * layout.cols);
    for (float& weight : weights) weight = FromBF16(ToBF16(weight));
    const Floats exact = layout.rotated ? Rotated(weights) : weights;
    const Floats values = Quantized(GetParam(), weights, Encoding::kBF16, layout);
    // FP8 has no search, and its scale is rounded up to a BF16.
    const double allowance = layout.encoding == Encoding::kFp8 ? 1.05 : 1;
    EXPECT_LT(SquaredDistance(values, exact),
              allowance * SquaredDistance(PlainlyRounded(exact, layout), exact));
    const auto product = [&](const Floats& other) {
      return std::inner_product(exact.begin(), exact.end(), other.begin(), 0.0);
    };
    EXPECT_NEAR(product(values) / product(exact), 1, 0.002) << "the weights have shrunk or grown";
    EXPECT_EQ(Quantized(GetParam(), weights, Encoding::kF32, layout), values);
  }
}

TEST_P(DeviceTest, QuantizingKeepsZerosAndWhatIsNotFiniteToTheirOwnGroups) {
  constexpr int kCols = 2 * kMaxGroupCols;
  for (const MatrixLayout& format : kRoundedFormats) {
    const MatrixLayout layout = format.Sized(kPanelRows, kCols);
    Floats weights = Random(kPanelRows * kCols);
    const Floats before = Quantized(GetParam(), weights, Encoding::kF32, layout);
    std::fill_n(weights.begin(), kCols, 0.0F);
    weights[kCols + 5] = std::numeric_limits<float>::infinity();
    weights[2 * kCols + 5] = std::numeric_limits<float>::quiet_NaN();
    const Floats after = Quantized(GetParam(), weights, Encoding::kF32, layout);
    const int spoilt = layout.rotated ? kRotatedCols : layout.group_cols;
    for (int i = 0; i < Count(after); ++i) {
      const bool is_spoilt = i >= kCols && i < 3 * kCols && i % kCols < spoilt;
      ASSERT_TRUE(is_spoilt ? std::isnan(after[i]) : after[i] == (i < kCols ? 0 : before[i]))
          << Name(layout.encoding) << " has " << after[i] << " at " << i;
    }
  }
}

}  // namespace
}  // namespace moiety::test
