// Prints the seconds that one layer's attention takes on a GPU, with a BF16 cache. gpu_attention.py runs it.
// Run: attention gqa|mla HEADS SEQUENCES CONTEXT QUERIES LAYERS REPEATS
// The queries are the last positions of each sequence. Each layer has a cache of its own.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "base/futex.h"
#include "ops/gpus.h"

namespace moiety {
namespace {

constexpr int kHeadCols = 128;
constexpr int kKvHeads = 8;
constexpr int kLatentCols = 512;
constexpr int kRopeCols = 64;
constexpr int kWarmUps = 2;  // The second run of a series makes its CUDA graph.

struct Workload {
  bool is_mla;
  int heads;
  int sequences;
  int context;
  int queries;
  int layers;
  int repeats;
};

// A GPU, and random inputs in its memory.
class Inputs {
 public:
  Accelerator& gpu() { return *gpu_; }

  template <class T>
  DeviceSpan<T> Put(const std::vector<T>& values) {
    const DeviceSpan<T> array = Allocate<T>(Count(values));
    gpu_->Upload(values.data(), array);
    return array;
  }

  // Returns fp32 or BF16 noise. It repeats, since drawing a gigabyte would take longer than the benchmark.
  DeviceBytes Noise(std::int64_t count, DType dtype, float deviation = 1) {
    std::normal_distribution<float> normal(0, deviation);
    std::vector<float> floats(std::min<std::int64_t>(count, 1 << 19));
    std::ranges::generate(floats, [&] { return normal(random_); });
    std::vector<decltype(ToBF16(0))> halves(floats.size());
    std::ranges::transform(floats, halves.begin(), [](float value) { return ToBF16(value); });
    const auto tile = dtype == DType::kF32 ? as_bytes(std::span(floats)) : as_bytes(std::span(halves));
    const DeviceBytes bytes = Allocate<std::byte>(count * SizeOf(dtype));
    for (std::int64_t first = 0; first < bytes.size(); first += Count(tile))
      gpu_->Upload(tile.data(),
                   bytes.Slice(first, std::min<std::int64_t>(Count(tile), bytes.size() - first)));
    return bytes;
  }

  Tensor Noise(int rows, int heads, int cols) {
    const DeviceBytes bytes = Noise(std::int64_t{rows} * heads * cols, DType::kF32);
    return TensorAt(bytes, 0, DType::kF32, rows, heads * cols).SplitHeads(heads);
  }

  // Returns a matrix for each head. A packed BF16 matrix has nothing but weights, so noise is one.
  DeviceSpan<Matrix> Expanders(int heads) {
    const MatrixLayout layout{Encoding::kBF16, kHeadCols, kLatentCols};
    std::vector<Matrix> matrices(heads);
    for (Matrix& matrix : matrices)
      matrix = {layout, Noise(kHeadCols * kLatentCols, DType::kBF16, 1 / std::sqrt(float{kLatentCols}))};
    return Put(matrices);
  }

  // Returns the pages in a random order, as in a cache that has been in use.
  DeviceInts Pages(int count) {
    std::vector<std::int32_t> pages(count);
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, random_);
    return Put(pages);
  }

 private:
  template <class T>
  DeviceSpan<T> Allocate(std::int64_t count) {
    DeviceSpan<T> array;
    memory_.push_back(gpu_->LayOut([&](Arena& arena) { array = arena.Take<T>(count); }));
    return array;
  }

  std::unique_ptr<Accelerator> gpu_ = OpenGpu(0, Precision::kAuto);
  std::vector<DeviceMemory> memory_;
  std::mt19937 random_{1};
};

std::vector<AttentionArgs> MakeLayers(const Workload& work, int query_cols, Inputs& inputs) {
  const int pages = CeilDiv(work.context, kPageTokens);
  std::vector<AttentionSegment> segments(work.sequences);
  for (int i = 0; i < work.sequences; ++i)
    segments[i] = {i * work.queries, work.queries, work.context - work.queries, i * pages};
  const AttentionArgs shared{.segments = inputs.Put(segments),
                             .pages = inputs.Pages(work.sequences * pages),
                             .scale = 1 / std::sqrt(static_cast<float>(query_cols))};

  const int rows = work.sequences * pages * kPageTokens * (work.is_mla ? 1 : kKvHeads);
  const int cols = work.is_mla ? kLatentCols + kRopeCols : 2 * kHeadCols;
  const DeviceBytes bytes = inputs.Noise(std::int64_t{work.layers} * rows * cols, DType::kBF16);
  std::vector<AttentionArgs> layers(work.layers, shared);
  for (int i = 0; i < work.layers; ++i) {
    const Tensor cache = TensorAt(bytes, bytes.size() / work.layers * i, DType::kBF16, rows, cols);
    layers[i].cache = work.is_mla ? KvCache{cache, 1, cols, 0, kLatentCols}
                                  : KvCache{cache, kKvHeads, kHeadCols, kHeadCols, kHeadCols};
  }
  return layers;
}

// Returns the median time of a layer. As in a model, MLA's decode is absorbed and its prefill expanded.
double Seconds(const Workload& work) {
  Inputs inputs;
  Accelerator& gpu = inputs.gpu();
  const bool expands = work.is_mla && work.queries > 1;
  const int value_cols = work.is_mla && !expands ? kLatentCols : kHeadCols;
  const int query_cols = value_cols + (work.is_mla ? kRopeCols : 0);
  const std::vector<AttentionArgs> layers = MakeLayers(work, query_cols, inputs);
  const Tensor queries = inputs.Noise(work.sequences * work.queries, work.heads, query_cols);
  const Tensor out = inputs.Noise(queries.rows(), work.heads, value_cols);
  LatentExpansion expansion;
  if (expands) expansion = {inputs.Expanders(work.heads), inputs.Expanders(work.heads)};

  std::vector<double> times(kWarmUps + work.repeats);
  for (double& time : times) {
    const Deadline start = Clock::now();
    for (const AttentionArgs& layer : layers) {
      if (expands)
        gpu.ExpandedAttention(queries, layer, expansion, out);
      else
        gpu.PagedAttention(queries, layer, out);
    }
    gpu.Synchronize();
    time = std::chrono::duration<double>(Clock::now() - start).count() / work.layers;
  }
  std::sort(times.begin() + kWarmUps, times.end());

  // A row that averages many values is far smaller than the noise that it replaced.
  std::vector<float> last(work.heads * value_cols);
  gpu.Download(out.Rows(out.rows() - 1, 1), last.data());
  const double square = std::inner_product(last.begin(), last.end(), last.begin(), 0.0) / Count(last);
  if (work.context >= kPageTokens && !(square > 0 && square < 0.5))
    Fail("the output is wrong: its mean square is {}", square);
  return times[kWarmUps + work.repeats / 2];
}

}  // namespace
}  // namespace moiety

int main(int argc, char** argv) {
  try {
    const std::string_view kind = argc == 8 ? argv[1] : "";
    if (kind != "gqa" && kind != "mla")
      moiety::Fail("the arguments are: gqa|mla HEADS SEQUENCES CONTEXT QUERIES LAYERS REPEATS");
    const auto number = [&](int index) { return std::max(std::atoi(argv[index]), 1); };
    const moiety::Workload work{kind == "mla", number(2), number(3), number(4),
                                number(5),     number(6), number(7)};
    if (work.queries > work.context) moiety::Fail("QUERIES must not exceed CONTEXT");
    if (!work.is_mla && work.heads % moiety::kKvHeads != 0) moiety::Fail("HEADS must be a multiple of 8");
    fmt::print("{}\n", moiety::Seconds(work));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
