// Times the expert kernels of each weight encoding on weights that are not in the cache.
// Run: kernels [THREADS [HIDDEN WIDTH [FORMAT...]]]. MOIETY_ISA chooses the instruction set.

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "base/futex.h"
#include "checkpoint/block_types.h"
#include "ops/cpu/cpu_device.h"
#include "ops/panel.h"

namespace moiety {
namespace {

constexpr std::int64_t kWeights = 200'000'000;
constexpr int kRowCounts[] = {1, 2, 4, 16, 48, 192};

Matrix RandomWeights(Device& device, const MatrixLayout& layout, std::vector<DeviceMemory>& memory) {
  static std::mt19937 random(1);
  PanelRows rows;
  rows.Reset(layout);
  for (int row = 0; row < kPanelRows; ++row) {
    // Codes that are small and finite in every encoding.
    const bool is_integer = IsInteger(layout.encoding);
    const int mask = is_integer ? (1 << BitsOf(layout.encoding)) - 1 : 0x07;
    std::generate(rows.codes(row), rows.codes(row + 1),
                  [&] { return static_cast<std::byte>((random() & mask) | (is_integer ? 0 : 0x38)); });
    std::fill_n(rows[row].scales, layout.groups(), 0x1p-14F);
    std::fill_n(rows[row].sub_scales, layout.groups() * layout.subgroups_per_group(), 0x11);
  }
  std::vector<std::byte> panel(layout.panel_bytes());
  rows.Pack(panel.data());
  const Matrix matrix{layout, memory.emplace_back(device.Allocate(layout.bytes())).bytes};
  for (int i = 0; i < layout.panels(); ++i)
    device.Upload(panel.data(), matrix.data.Slice(i * Count(panel), Count(panel)));
  return matrix;
}

// Returns the median time of a few grouped FFNs in which each expert gets `rows` rows.
double Seconds(Device& device, DeviceSpan<Ffn> ffns, int hidden, int rows) {
  const int entries = Count(ffns) * rows;
  RowGroups groups;
  Tensor x;
  Tensor out;
  const DeviceMemory memory = device.LayOut([&](Arena& arena) {
    groups = {arena.Take<std::int32_t>(ffns.size() + 1), arena.Take<RowRef>(entries),
              arena.Take<std::int32_t>(entries)};
    x = arena.TakeTensor(DType::kF32, 1, hidden);
    out = arena.TakeTensor(DType::kBF16, entries, hidden);
  });
  std::vector<std::int32_t> numbers(entries + 1);
  std::iota(numbers.begin(), numbers.end(), 0);
  device.Upload(numbers.data(), groups.targets);
  for (std::int32_t& number : numbers) number *= rows;
  device.Upload(numbers.data(), groups.offsets);
  device.Upload(std::vector<float>(hidden, 0.5F).data(), x);
  std::vector<double> times(rows < 100 ? 9 : 3);
  for (double& time : times) {
    const Deadline start = Clock::now();
    device.GroupedFfn({&x, 1}, groups, ffns, out, {});
    time = std::chrono::duration<double>(Clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

// Returns the float formats, those that `quantization` gives the experts, and GGUF's.
std::vector<std::pair<std::string_view, MatrixLayout>> Formats() {
  std::vector<std::pair<std::string_view, MatrixLayout>> formats = {
      {"BF16", {Encoding::kBF16}},
      {"FP8", {Encoding::kFp8}},
      {"int8", QuantizedLayout(Encoding::kInt8)},
      {"int5", QuantizedLayout(Encoding::kInt5)},
      {"int4", QuantizedLayout(Encoding::kInt4)},
      {"int3", QuantizedLayout(Encoding::kNormal3)}};
  for (const BlockType& type : BlockTypes()) formats.emplace_back(type.name, type.layout);
  return formats;
}

void Run(int threads, int hidden, int width, const std::vector<std::string_view>& names) {
  ThreadPool pool(threads);
  cpu::CpuDevice device(pool, Precision::kAuto, cpu::ChooseIsa());
  const std::int64_t per_expert = std::int64_t{3} * hidden * width;
  fmt::print("{}: GB/s of weights / GOP/s, by rows an expert\n{:8}", device.kernels(), "");
  for (const int rows : kRowCounts) fmt::print("{:12}", rows);
  for (const auto& [name, format] : Formats()) {
    if (!names.empty() && std::ranges::count(names, name) == 0) continue;
    std::vector<DeviceMemory> memory;
    const auto make = [&, &format = format](int rows, int cols) {
      return RandomWeights(device, format.Sized(rows, cols), memory);
    };
    std::vector<Ffn> ffns(CeilDiv(kWeights, per_expert));
    for (Ffn& ffn : ffns) ffn = {make(width, hidden), make(width, hidden), make(hidden, width)};
    DeviceSpan<Ffn> table;
    memory.push_back(device.LayOut([&](Arena& arena) { table = arena.Take<Ffn>(Count(ffns)); }));
    device.Upload(ffns.data(), table);
    fmt::print("\n{:8}", name);
    for (const int rows : kRowCounts) {
      const double billions = Count(ffns) / Seconds(device, table, hidden, rows) / 1e9;
      fmt::print("{:7.1f} /{:3.0f}", billions * (2 * ffns[0].up.bytes() + ffns[0].down.bytes()),
                 billions * 2 * rows * per_expert);
    }
  }
  fmt::print("\n");
}

}  // namespace
}  // namespace moiety

int main(int argc, char** argv) {
  const auto argument = [&](int index, int fallback) {
    return index < argc ? std::clamp(std::atoi(argv[index]), 1, 1 << 14) : fallback;
  };
  try {
    moiety::Run(argument(1, 2), argument(2, 2048), argument(3, 1408),
                {argv + std::min(argc, 4), argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
