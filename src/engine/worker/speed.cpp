#include "engine/worker/speed.h"

#include <vector>

#include "base/futex.h"

namespace moiety {

double MeasureSpeed(Device& device) {
  constexpr int kRows = 4;
  constexpr std::chrono::milliseconds kDuration{250};
  Matrix weights{{Encoding::kBF16, /*rows=*/16384, /*cols=*/4096}};
  Tensor x;
  Tensor out;
  const DeviceMemory memory = device.LayOut([&](Arena& arena) {
    weights.data = arena.Take<std::byte>(weights.bytes());
    x = arena.TakeTensor(DType::kF32, kRows, weights.cols);
    out = arena.TakeTensor(DType::kF32, kRows, weights.rows);
  });
  // Writes the weights, since untouched pages would all map to one zero page and stay in cache.
  const std::vector<std::byte> panel(weights.panel_bytes());
  for (int i = 0; i < weights.panels(); ++i) {
    device.Upload(panel.data(), weights.data.Slice(i * weights.panel_bytes(), weights.panel_bytes()));
  }
  const Deadline start = Clock::now();
  double products = 0;
  for (float last = 0; Clock::now() - start < kDuration; ++products) {
    device.Linear(x, weights, out);
    device.Download(out.FirstRows(1).Cols(0, 1), &last);  // Waits for the device.
  }
  return products * weights.rows * weights.cols / std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace moiety
