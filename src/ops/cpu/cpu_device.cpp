#include "ops/cpu/cpu_device.h"

#include <algorithm>
#include <cstring>

namespace moiety::cpu {

Context::Context(ThreadPool& threads, Precision precision, Isa isa)
    : pool(threads),
      row(GetRowKernels(isa)),
      gemm(GetGemmKernels(isa)),
      attention(GetAttentionKernels(isa)),
      precision_(precision),
      shared_scratch_(Mapping::Private(kSharedScratchBytes)),
      thread_scratch_(Mapping::Private(threads.threads() * kThreadScratchBytes)) {}

std::int64_t Context::StagedStride(const Matrix& weights) const {
  return StagedRows::Stride(weights.cols, Quantizes(weights));
}

StagedRows Context::TakeStaged(Arena& arena, int rows, const Matrix& weights) const {
  const std::int64_t stride = StagedStride(weights);
  return {arena.Take<std::byte>(rows * stride).address(), stride, Quantizes(weights)};
}

void Context::ForEachRow(int rows, std::int64_t cols, FunctionRef<void(int row)> body) const {
  constexpr std::int64_t kElementsPerTask = 32 << 10;  // Some ten microseconds.
  const auto rows_per_task = static_cast<int>(CeilDiv(kElementsPerTask, std::max<std::int64_t>(cols, 1)));
  pool.ParallelFor(CeilDiv(rows, rows_per_task), [&](int task, int) {
    const int end = std::min(rows, (task + 1) * rows_per_task);
    for (int r = task * rows_per_task; r < end; ++r) body(r);
  });
}

DeviceMemory CpuDevice::Allocate(std::int64_t bytes) {
  const auto mapping = std::make_shared<Mapping>(Mapping::Private(bytes));
  return {{mapping->data(), bytes}, mapping};
}

void CpuDevice::CopyIn(const void* host, std::int64_t bytes, void* target) {
  if (bytes > 0) std::memcpy(target, host, bytes);
}

void CpuDevice::CopyOut(const void* source, std::int64_t bytes, void* host) { CopyIn(source, bytes, host); }

}  // namespace moiety::cpu
