#include "device_test.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops/cpu/cpu_device.h"

namespace moiety::test {
namespace {

// From the definition of a binary floating-point format.
float FloatOf(unsigned bits, int exponent_bits, int mantissa_bits) {
  const int exponent = static_cast<int>(bits >> mantissa_bits) & ((1 << exponent_bits) - 1);
  const unsigned mantissa = (bits & ((1U << mantissa_bits) - 1)) + (exponent > 0 ? 1U << mantissa_bits : 0);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const float magnitude =
      std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - mantissa_bits);
  return bits >> (exponent_bits + mantissa_bits) != 0 ? -magnitude : magnitude;
}

}  // namespace

void DeviceTest::SetUp() {
  if (!IsSupported(GetParam().isa)) GTEST_SKIP() << "this processor lacks " << Name(GetParam().isa);
  UseThreads(2);
}

void DeviceTest::UseThreads(int threads) {
  pools_.push_back(std::make_unique<ThreadPool>(threads));
  devices_.push_back(std::make_unique<cpu::CpuDevice>(*pools_.back(), GetParam().precision, GetParam().isa));
}

Floats DeviceTest::Random(std::int64_t count, float deviation) {
  std::normal_distribution<float> normal(0, deviation);
  Floats values(count);
  for (float& value : values) value = normal(random_);
  return values;
}

TestMatrix DeviceTest::RandomMatrix(DType dtype, int rows, int cols) {
  const MatrixLayout layout{dtype, rows, cols, /*group_cols=*/24};
  const int padded_rows = layout.panels() * kPanelRows;
  const int groups = CeilDiv(cols, layout.group_cols);
  const std::int64_t size = dtype == DType::kI8 ? sizeof(float) : SizeOf(dtype);
  const Floats scales = Random(padded_rows * groups, 1e-3F);
  Floats values = Random(padded_rows * cols, 0.1F);
  std::vector<std::byte> stored(values.size() * size);
  for (int i = 0; i < Count(values); ++i) {
    auto bits = std::bit_cast<std::uint32_t>(values[i]);
    if (dtype == DType::kBF16) {
      values[i] = FloatOf(bits >>= 16, 8, 7);
    } else if (dtype == DType::kF16) {
      values[i] = FloatOf(bits = RandomBelow(0x3400) | RandomBelow(2) << 15, 5, 10);
    } else if (dtype == DType::kF8E4M3) {
      bits = RandomBelow(0x7F) | RandomBelow(2) << 7;  // Every finite code.
      values[i] = FloatOf(bits, 4, 3) * scales[i / cols * groups + i % cols / layout.group_cols];
    } else if (dtype == DType::kI8) {
      // Values that quantise exactly: each group has a 127, times a power of two.
      const int steps = i % cols % kInt8GroupCols == 0 ? -127 : RandomBelow(255) - 127;
      values[i] = std::ldexp(static_cast<float>(steps), -9 - (i / cols + i % cols / kInt8GroupCols) % 3);
      bits = std::bit_cast<std::uint32_t>(values[i]);
    }
    std::memcpy(&stored[i * size], &bits, size);
  }
  std::vector<std::byte> packed(layout.bytes());
  for (int panel = 0; panel < layout.panels(); ++panel) {
    PackPanel(layout, &stored[panel * kPanelRows * size * cols], &scales[panel * kPanelRows * groups],
              &packed[panel * layout.panel_bytes()]);
  }
  return {{layout, PutArray(packed)}, values};
}

Tensor DeviceTest::Zeros(int rows, int cols, DType dtype) {
  Tensor tensor;
  memory_.push_back(device().LayOut([&](Arena& arena) { tensor = arena.TakeTensor(dtype, rows, cols); }));
  return tensor;
}

Tensor DeviceTest::Put(const Floats& values, int cols, DType dtype) {
  const Tensor wide = Zeros(Count(values) / cols, cols);
  device().Upload(values.data(), wide);
  const Tensor tensor = Zeros(wide.rows(), cols, dtype);
  device().Copy(wide, tensor);
  return tensor;
}

Floats DeviceTest::Get(Tensor tensor) {
  const Tensor wide = Zeros(tensor.rows(), tensor.heads() * tensor.cols());
  device().Copy(tensor, wide.SplitHeads(tensor.heads()));
  Floats values(wide.rows() * wide.cols());
  device().Download(wide, values.data());
  return values;
}

Floats DeviceTest::Product(const TestMatrix& matrix, Floats x) {
  const int cols = matrix.packed.cols;
  if (matrix.packed.dtype == DType::kI8 && GetParam().precision == Precision::kAuto) {
    for (int first = 0; first < cols; first += kInt8GroupCols) {
      const std::span group = std::span(x).subspan(first, std::min(kInt8GroupCols, cols - first));
      float scale = 1e-30F;
      for (const float value : group) scale = std::max(scale, std::abs(value) / 32767);
      for (float& value : group) value = std::nearbyint(value * (1 / scale)) * scale;
    }
  }
  Floats y(matrix.packed.rows);
  for (int row = 0; row < Count(y); ++row) {
    double sum = 0;
    for (int col = 0; col < cols; ++col) sum += double{matrix.values[row * cols + col]} * x[col];
    y[row] = static_cast<float>(sum);
  }
  return y;
}

Floats DeviceTest::Stored(Floats values) {
  if (storage() == DType::kF32) return values;
  for (float& value : values) value = FromBF16(ToBF16(value));
  return values;
}

Floats Slice(const Floats& values, std::int64_t first, int count) {
  return {values.begin() + first, values.begin() + first + count};
}

testing::AssertionResult Near(const Floats& actual, const Floats& expected, double tolerance) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  double error = 0;
  double norm = 0;
  for (int i = 0; i < Count(actual); ++i) {
    error += std::pow(double{actual[i]} - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  if (norm > 0 && std::sqrt(error / norm) <= tolerance) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the relative error is " << std::sqrt(error / norm);
}

INSTANTIATE_TEST_SUITE_P(Cpu, DeviceTest,
                         testing::Values(Backend{cpu::Isa::kAvx2, Precision::kAuto},
                                         Backend{cpu::Isa::kAvx2, Precision::kFloat32},
                                         Backend{cpu::Isa::kPortable, Precision::kAuto},
                                         Backend{cpu::Isa::kPortable, Precision::kFloat32}),
                         [](const testing::TestParamInfo<Backend>& backend) {
                           return std::string(Name(backend.param.isa)) +
                                  (backend.param.precision == Precision::kAuto ? "_auto" : "_float32");
                         });

}  // namespace moiety::test
