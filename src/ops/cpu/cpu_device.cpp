// The CPU device's shared context, and its allocation and copies.

#include "ops/cpu/cpu_device.h"

#include <algorithm>
#include <cstring>
#include <functional>

namespace moiety::cpu {

Context::Context(ThreadPool& threads, Precision precision, Isa chosen)
    : pool(threads),
      isa(chosen),
      row(GetRowKernels(isa)),
      quantize(GetQuantizeKernels(isa)),
      attention(GetAttentionKernels(isa)),
      recurrent(GetRecurrentKernels(isa)),
      precision_(precision),
      float_gemm_(GetFloatGemmKernels(isa)),
      integer_gemm_(GetIntegerGemmKernels(isa)),
      shared_scratch_(Mapping::Private(shared_scratch_bytes())),
      thread_scratch_(Mapping::Private(threads.threads() * kThreadScratchBytes)) {}

Product Context::ProductFor(const Matrix& weights) const {
  const GemmKernels& gemm = IsInteger(weights.encoding) ? integer_gemm_ : float_gemm_;
  return gemm.choose(weights, precision_ == Precision::kAuto ? weights.rounding : InputRounding::kNone, isa);
}

bool Context::StagesAlike(const Matrix& first, const Matrix& second) const {
  const auto is_plain = [](const Matrix& weights) {
    return weights.input_order.empty() && weights.input_scales.empty();
  };
  return is_plain(first) && is_plain(second) && first.rotated == second.rotated &&
         first.cols == second.cols && first.rounding == second.rounding &&
         ProductFor(first).form == ProductFor(second).form;
}

void Context::Stage(const void* source, DType dtype, int cols, const Matrix& weights, const InputForm& form,
                    StagedRow target, Arena scratch) const {
  float* values = scratch.Take<float>(RoundUp(cols, kMaxGroupCols)).address();
  row.widen(source, dtype, cols, values);
  if (!weights.input_order.empty()) {
    float* ordered = scratch.Take<float>(RoundUp(weights.cols, kMaxGroupCols)).address();
    std::transform(weights.input_order.address(), weights.input_order.address() + weights.cols, ordered,
                   [=](int col) { return col < 0 ? 0 : values[col]; });
    values = ordered;
  }
  StageInPlace(values, {0, weights.cols}, weights, form, target);
}

void Context::StageInPlace(float* values, Range cols, const Matrix& weights, const InputForm& form,
                           StagedRow target) const {
  const int padded = cols.end() == weights.cols ? weights.padded_cols() - cols.first : cols.count;
  std::fill(values + cols.count, values + padded, 0.0F);
  if (!weights.input_scales.empty()) {
    std::transform(values, values + cols.count, weights.input_scales.address() + cols.first, values,
                   std::multiplies());
  }
  for (int first = 0; first < cols.count && RoundsToFp8(weights); first += kScaledCols) {
    alignas(float) std::byte rounded[RowBytes(DType::kScaledF8, kScaledCols)];
    const int count = std::min(kScaledCols, cols.count - first);
    row.narrow(values + first, count, DType::kScaledF8, rounded);
    row.widen(rounded, DType::kScaledF8, count, values + first);
  }
  if (weights.rotated) quantize.rotate(values, padded);
  row.stage(values, padded, form, target.From(cols.first));
}

int Context::StripFor(const Matrix& weights) const {
  if (RoundsToFp8(weights)) return kScaledCols;
  const InputForm form = ProductFor(weights).form;
  return std::max(kStripOutputs, IsInteger(form.type) ? form.group_cols() : 0);
}

void Context::Multiply(const Product& product, const StagedRows& x, const Matrix& weights, Range outputs,
                       FloatRows out, const std::byte* next_weights) const {
  product.multiply(x, weights, outputs, out, next_weights);
  for (int r = 0; r < x.rows && !weights.bias.empty(); ++r) {
    row.accumulate(weights.bias.address() + outputs.first, DType::kF32, 1, outputs.count, out[r]);
  }
}

void Context::ForEachRow(int rows, std::int64_t cols, FunctionRef<void(int row)> body) const {
  constexpr std::int64_t kElementsPerTask = 32 << 10;  // About ten microseconds of work.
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

void CpuDevice::CopyOut(const void* source, std::int64_t bytes, void* host) {
  constexpr std::int64_t kBytesPerTask = 64 << 10;
  context_.pool.ParallelFor(static_cast<int>(CeilDiv(bytes, kBytesPerTask)), [&](std::int64_t task, int) {
    const std::int64_t first = task * kBytesPerTask;
    std::memcpy(static_cast<std::byte*>(host) + first, static_cast<const std::byte*>(source) + first,
                std::min(kBytesPerTask, bytes - first));
  });
}

}  // namespace moiety::cpu
