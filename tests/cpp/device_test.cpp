#include "device_test.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops/cpu/cpu_device.h"
#include "ops/cpu/pack_kernel.h"
#include "ops/gpus.h"
#include "ops/panel.h"

namespace moiety::test {
namespace {

// Packs a panel, and expects the same bytes from every instruction set that this processor has.
void PackWithEveryIsa(const MatrixLayout& layout, PanelRows& rows, std::byte* panel) {
  rows.Pack(panel);
  for (const cpu::Isa isa : cpu::kIsas) {
    if (!cpu::IsSupported(isa)) continue;
    std::vector<std::byte> other(layout.panel_bytes(), std::byte{0x55});
    cpu::GetPackKernel(isa)(layout, rows[0], other.data());
    EXPECT_TRUE(std::equal(other.begin(), other.end(), panel)) << Name(isa);
  }
}

// Decodes a float from the definition of a binary floating-point format.
float FloatOf(unsigned bits, int exponent_bits, int mantissa_bits) {
  const int exponent = static_cast<int>(bits >> mantissa_bits) & ((1 << exponent_bits) - 1);
  const unsigned mantissa = (bits & ((1U << mantissa_bits) - 1)) + (exponent > 0 ? 1U << mantissa_bits : 0);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const float magnitude =
      std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - mantissa_bits);
  return bits >> (exponent_bits + mantissa_bits) != 0 ? -magnitude : magnitude;
}

// Returns the unscaled value of a code, or of a float's bits.
float ValueOf(Encoding encoding, std::uint32_t bits, int zero) {
  if (encoding == Encoding::kF32) return std::bit_cast<float>(bits);
  if (encoding == Encoding::kBF16) return FloatOf(bits, 8, 7);
  if (encoding == Encoding::kF16) return FloatOf(bits, 5, 10);
  if (encoding == Encoding::kFp8) return FloatOf(bits, 4, 3);
  if (encoding == Encoding::kFp4) return FloatOf(bits, 2, 1);
  if (HasTable(encoding)) return TableOf(encoding).unit * TableOf(encoding).levels.at(bits);
  return static_cast<float>(static_cast<int>(bits) - zero);
}

// Quantises and dequantises `x`. Each run of `cols` values gets a scale that brings its largest to `limit`.
template <class Round>
void RoundInGroups(Floats& x, int cols, float limit, const Round& round) {
  for (int first = 0; first < Count(x); first += cols) {
    const std::span group = std::span(x).subspan(first, std::min(cols, Count(x) - first));
    float scale = 1e-30F;
    for (const float value : group) scale = std::max(scale, std::abs(value) / limit);
    for (float& value : group) value = round(value * (1 / scale)) * scale;
  }
}

// Rounds a matrix's inputs as the back end does.
void RoundInputs(const Matrix& matrix, std::optional<cpu::Isa> isa, Floats& x) {
  const Encoding encoding = matrix.encoding;
  const bool has_bf16 = encoding == Encoding::kBF16 || encoding == Encoding::kFp8;
  if (isa ? isa >= cpu::Isa::kAvx512Bf16 && has_bf16 : encoding != Encoding::kF32) {
    for (float& value : x) value = FromBF16(ToBF16(value));
  }
  if (!isa || isa == cpu::Isa::kPortable || encoding <= Encoding::kFp8) return;
  // AVX2 sums pairs of byte products in 16 bits, and for small levels half of a run's.
  const int level = isa == cpu::Isa::kAvx2 ? LargestLevel(encoding) : 0;
  const bool wide = encoding == Encoding::kInt8 && (level > 0 || matrix.rounding == InputRounding::kFine);
  const int most_cols = level == 0 || level > 16 ? 128 : level <= 8 ? 64 : 32;
  RoundInGroups(x, std::clamp(matrix.scaled_cols(), 32, most_cols),
                wide         ? 32767
                : level > 64 ? 64
                             : 127,
                [](float value) { return std::nearbyint(value); });
}

std::vector<Backend> AllBackends() {
  std::vector<Backend> backends = {{std::nullopt, Precision::kAuto}, {std::nullopt, Precision::kFloat32}};
  for (const cpu::Isa isa : cpu::kIsas) {
    backends.push_back({isa, Precision::kAuto});
    if (isa < cpu::Isa::kAvx512Bf16)
      backends.push_back({isa, Precision::kFloat32});  // In fp32, the later ones are the same as kAvx512.
  }
  return backends;
}

}  // namespace

Floats Rotated(const Floats& values) {
  Floats rotated(values.size());
  for (unsigned i = 0; i < values.size(); ++i) {
    double sum = 0;
    for (unsigned j = 0; j < 64; ++j)
      sum += values[i / 64 * 64 + j] * (std::popcount(i % 64 & j) % 2 == 0 ? 1.0 : -1.0);
    rotated[i] = static_cast<float>(sum / 8);
  }
  return rotated;
}

float NearestFp8(float value) {
  unsigned code = 0;
  for (; code < 0x7E; ++code) {
    const float middle = (FloatOf(code, 4, 3) + FloatOf(code + 1, 4, 3)) / 2;
    if (std::abs(value) < middle || (std::abs(value) == middle && code % 2 == 0)) break;
  }
  return std::copysign(FloatOf(code, 4, 3), value);
}

void DeviceTest::SetUp() {
  if (const std::optional<cpu::Isa> isa = GetParam().isa) {
    if (!IsSupported(*isa)) GTEST_SKIP() << "this processor lacks " << Name(*isa);
    return UseThreads(2);
  }
  try {
    CountGpus();
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  // The fp32 mode gets so little scratch memory that work goes through it in slabs.
  device_ = OpenGpu(0, GetParam().precision, storage() == DType::kF32 ? 448 << 10 : 64 << 20);
}

void DeviceTest::UseThreads(int threads) {
  const std::optional<cpu::Isa> isa = GetParam().isa;
  if (!isa) return;
  device_.reset();
  pool_ = std::make_unique<ThreadPool>(threads);
  device_ = std::make_unique<cpu::CpuDevice>(*pool_, GetParam().precision, *isa);
}

Floats DeviceTest::Random(std::int64_t count, float deviation) {
  std::normal_distribution<float> normal(0, deviation);
  Floats values(count);
  for (float& value : values) value = normal(random_);
  return values;
}

TestMatrix DeviceTest::RandomMatrix(MatrixLayout format, int rows, int cols) {
  format = format.Sized(rows, cols);
  const Encoding encoding = format.encoding;
  const int bits = BitsOf(encoding);
  const int padded = format.padded_cols();
  const auto random_bits = [&]() -> std::uint32_t {
    if (bits == 32 || encoding == Encoding::kBF16)
      return std::bit_cast<std::uint32_t>(Random(1, 0.1F)[0]) >> (32 - bits);
    if (encoding == Encoding::kF16) return RandomBelow(0x3400) | RandomBelow(2) << 15;
    return encoding == Encoding::kFp8 ? RandomBelow(0x7F) | RandomBelow(2) << 7 : RandomBelow(1 << bits);
  };
  Floats values(format.panels() * kPanelRows * padded);
  std::vector<std::byte> packed(format.bytes());
  PanelRows panel;
  for (int row = 0; row < format.panels() * kPanelRows; ++row) {
    const int r = row % kPanelRows;
    if (r == 0) panel.Reset(format);
    const CodedRow coded = panel[r];
    // Few enough bits for every type of scale.
    const int exponent =
        -6 - (IsInteger(encoding) ? std::bit_width(2U * LargestLevel(encoding) - 1) : bits) * 5 / 4 -
        (format.has_subgroups() ? 5 : 0);
    const auto random_scale = [&] { return std::ldexp(RandomBelow(255) - 127.0F, exponent); };
    float scale = 1;
    float min = 0;
    int zero = 0;
    for (int col = 0; col < (format.rotated ? padded : cols); ++col) {
      const int group = col / format.group_cols;
      if (HasScales(encoding) && col % format.group_cols == 0) {
        coded.scales[group] = scale = random_scale();
        if (format.has_mins) coded.mins[group] = min = 4 * random_scale();
        coded.zeros[group] = zero = format.has_zeros  ? RandomBelow(1 << bits)
                                    : format.has_mins ? 0
                                                      : 1 << (bits - 1);
      }
      if (format.has_subgroups() && col % format.subgroup_cols == 0) {
        const int byte = coded.sub_scales[col / format.subgroup_cols] = RandomBelow(0x7F) | RandomBelow(2)
                                                                                                << 7;
        const int min_factor = coded.sub_mins[col / format.subgroup_cols] = RandomBelow(64);
        const bool shares_byte = format.sub_scales == SubScales::kNibbles;
        scale = coded.scales[group] * (format.sub_scales == SubScales::kE4M3 ? FloatOf(byte, 4, 3)
                                       : shares_byte                         ? byte % 16
                                                                             : byte - byte / 128 * 256);
        min = coded.mins[group] * (shares_byte ? byte / 16 : min_factor);
      }
      const std::uint32_t code = random_bits();
      std::memcpy(panel.codes(r) + col * CeilDiv(bits, 8), &code, CeilDiv(bits, 8));
      values[row * padded + col] = scale * ValueOf(encoding, code, zero) + min;
    }
    if (r == kPanelRows - 1)
      PackWithEveryIsa(format, panel, packed.data() + row / kPanelRows * format.panel_bytes());
  }
  return {{format, PutArray(packed)}, values};
}

Tensor DeviceTest::Zeros(int rows, int cols, DType dtype) {
  return {Allocate(rows * RowBytes(dtype, cols)), dtype, rows, cols};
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
  const Matrix& packed = matrix.packed;
  const bool rounds = GetParam().precision == Precision::kAuto && packed.rounding != InputRounding::kNone;
  if (!packed.input_order.empty()) {
    const Floats given = std::exchange(x, {});
    for (const int col : GetArray(packed.input_order)) x.push_back(col < 0 ? 0 : given[col]);
  }
  const Floats scales = GetArray(packed.input_scales);
  for (int col = 0; col < Count(scales); ++col) x[col] *= scales[col];
  if (rounds && packed.rounding == InputRounding::kFp8) RoundInGroups(x, 128, 448, NearestFp8);
  x.resize(packed.padded_cols());
  if (packed.rotated) x = Rotated(x);
  if (rounds) RoundInputs(packed, GetParam().isa, x);

  Floats y = packed.bias.empty() ? Floats(packed.rows) : GetArray(packed.bias);
  for (int row = 0; row < Count(y); ++row) {
    double sum = y[row];
    for (int col = 0; col < Count(x); ++col) sum += double{matrix.values[row * Count(x) + col]} * x[col];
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

namespace {

std::string BackendName(const testing::TestParamInfo<Backend>& backend) {
  const std::optional<cpu::Isa> isa = backend.param.isa;
  return std::string(isa ? Name(*isa) : "cuda") +
         (backend.param.precision == Precision::kAuto ? "_auto" : "_float32");
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(All, DeviceTest, testing::ValuesIn(AllBackends()), BackendName);

}  // namespace moiety::test
