#include "engine/worker/speed.h"

#include <algorithm>
#include <vector>

#include "base/futex.h"
#include "base/host.h"
#include "base/topology.h"
#include "ops/cpu/cpu_device.h"

namespace moiety {
namespace {

constexpr int kTimedCols = 4096;

// Returns the weights a second of a GEMM of `tokens` with a BF16 matrix of `rows`. `writers` fill the matrix.
double WeightsPerSecond(Device& device, int tokens, int rows, ThreadPool& writers) {
  constexpr std::chrono::milliseconds kDuration{250};
  Matrix weights{{Encoding::kBF16, rows, kTimedCols}};
  Tensor x;
  Tensor out;
  const DeviceMemory memory = device.LayOut([&](Arena& arena) {
    weights.data = arena.Take<std::byte>(weights.bytes());
    x = arena.TakeTensor(DType::kF32, tokens, weights.cols);
    out = arena.TakeTensor(DType::kF32, tokens, weights.rows);
  });
  // Writes the weights, since untouched pages would all map to one zero page and stay in cache.
  const std::vector<std::byte> panel(weights.panel_bytes());
  writers.ParallelFor(weights.panels(), [&](int i, int) {
    device.Upload(panel.data(), weights.data.Slice(i * weights.panel_bytes(), weights.panel_bytes()));
  });
  const Deadline start = Clock::now();
  double products = 0;
  for (float last = 0; Clock::now() - start < kDuration; ++products) {
    device.Linear(x, weights, out);
    device.Download(out.FirstRows(1).Cols(0, 1), &last);  // Waits for the device.
  }
  return products * weights.rows * weights.cols / std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

double MeasureSpeed(Device& device) {
  ThreadPool caller(1);
  return WeightsPerSecond(device, /*tokens=*/4, /*rows=*/16384, caller);
}

double MeasureHostBandwidth(std::optional<int> threads) {
  const Topology topology;
  const Affinity node = topology.Spread(topology.nodes()).front();
  const int usable =
      std::min(threads.value_or(node.threads() * topology.nodes()), CpuQuota().value_or(1 << 20));
  ThreadPool pool(std::clamp(usable / topology.nodes(), 1, node.threads()), node.cores);
  cpu::CpuDevice device(pool, Precision::kAuto, cpu::ChooseIsa());
  // Several times what the cores' caches can hold.
  const std::int64_t bytes = std::min(std::int64_t{std::max(8, pool.threads())} << 26, AvailableMemory() / 4);
  const int rows = static_cast<int>(std::max<std::int64_t>(1, bytes / SizeOf(DType::kBF16) / kTimedCols));
  return WeightsPerSecond(device, /*tokens=*/1, rows, pool) * SizeOf(DType::kBF16) *
         std::min(topology.nodes(), usable);
}

}  // namespace moiety
