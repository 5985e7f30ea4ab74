// The row-wise operations: embedding, copies, norms, RoPE and writes to the KV cache.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/cpu/cache_reader.h"
#include "ops/cpu/rotation.h"
#include "ops/panel.h"

namespace moiety::cpu {
namespace {

void NormalizeRow(const RowKernels& kernels, const float* x, const NormWeights& norm, int cols, float* out) {
  if (norm.bias.empty()) return kernels.rms_norm(x, norm.gain.address<float>(), norm.epsilon, cols, out);
  const float mean = std::accumulate(x, x + cols, 0.0F) / static_cast<float>(cols);
  std::transform(x, x + cols, out, [=](float value) { return value - mean; });
  kernels.rms_norm(out, norm.gain.address<float>(), norm.epsilon, cols, out);
  kernels.accumulate(norm.bias.address(), DType::kF32, 1, cols, out);
}

}  // namespace

void CpuDevice::Embed(const Matrix& table, int first_token, DeviceInts tokens, float scale, Tensor out) {
  // A row is scattered over its whole panel, which makes it costly enough to be a task.
  context_.pool.ParallelFor(out.rows(), [&](int r, int thread) {
    const int token = tokens.address()[r] - first_token;
    auto* values = out.address<float>(r);
    if (token < 0 || token >= table.rows) return std::fill(values, values + out.cols(), 0.0F);
    float* padded = context_.ThreadScratch(thread).Take<float>(table.padded_cols()).address();
    UnpackRow(table, table.data.address() + token / kPanelRows * table.panel_bytes(), token % kPanelRows,
              padded);
    if (table.rotated) context_.quantize.rotate(padded, table.padded_cols());
    std::transform(padded, padded + out.cols(), values, [=](float value) { return value * scale; });
  });
}

void CpuDevice::Copy(Tensor source, Tensor target) {
  context_.ForEachRow(source.rows(), source.heads() * source.cols(), [&](int r) {
    for (int head = 0; head < source.heads(); ++head) {
      if (source.dtype() == DType::kF32) {
        context_.row.narrow(source.address<float>(r, head), source.cols(), target.dtype(),
                            target.address(r, head));
      } else {
        context_.row.widen(source.address(r, head), source.dtype(), source.cols(),
                           target.address<float>(r, head));
      }
    }
  });
}

void CpuDevice::GatherRows(Tensor source, DeviceInts rows, Tensor target) {
  context_.ForEachRow(target.rows(), target.cols(), [&](int r) {
    std::copy_n(source.address<float>(rows.address()[r]), target.cols(), target.address<float>(r));
  });
}

void CpuDevice::Clamp(Tensor x, float limit) {
  context_.ForEachRow(x.rows(), x.cols(), [&](int r) {
    for (float& value : std::span(x.address<float>(r), x.cols())) value = std::clamp(value, -limit, limit);
  });
}

void CpuDevice::GateRows(Tensor logits, Tensor x) {
  context_.ForEachRow(x.rows(), x.cols(), [&](int r) {
    const float gate = 1 / (1 + std::exp(-*logits.address<float>(r)));
    for (float& value : std::span(x.address<float>(r), x.cols())) value *= gate;
  });
}

void CpuDevice::Apply(const Pointwise& f, Tensor x) {
  context_.ForEachRow(x.rows(), x.cols(), [&](int r) {
    context_.row.pointwise(f, x.address<float>(r), nullptr, x.cols(), x.address<float>(r));
  });
}

void CpuDevice::Gate(const Pointwise& f, Tensor gates, Tensor x) {
  context_.ForEachRow(x.rows(), x.heads() * x.cols(), [&](int r) {
    for (int head = 0; head < x.heads(); ++head) {
      auto* values = x.address<float>(r, head);
      context_.row.pointwise(f, gates.address<float>(r, head), values, x.cols(), values);
    }
  });
}

void CpuDevice::Add(Tensor x, float scale, Tensor sum) {
  context_.ForEachRow(x.rows(), x.cols(), [&](int r) {
    context_.row.accumulate(x.address(r), x.dtype(), scale, x.cols(), sum.address<float>(r));
  });
}

void CpuDevice::Normalize(Tensor x, const NormWeights& norm, Tensor out) {
  context_.ForEachRow(x.rows(), x.heads() * x.cols(), [&](int r) {
    for (int head = 0; head < x.heads(); ++head) {
      NormalizeRow(context_.row, x.address<float>(r, head), norm, x.cols(), out.address<float>(r, head));
    }
  });
}

void CpuDevice::AddAndNormalize(Tensor residual, Tensor delta, float delta_scale, const NormWeights& norm,
                                Tensor out) {
  context_.ForEachRow(residual.rows(), residual.cols(), [&](int r) {
    auto* sum = residual.address<float>(r);
    context_.row.accumulate(delta.address(r), DType::kF32, delta_scale, residual.cols(), sum);
    NormalizeRow(context_.row, sum, norm, residual.cols(), out.address<float>(r));
  });
}

void CpuDevice::RopeAngles(DeviceInts positions, Tensor frequencies, float scale, Tensor angles) {
  const int count = frequencies.cols();
  constexpr int kCostOfSinCos = 64;
  context_.ForEachRow(angles.rows(), kCostOfSinCos * count, [&](int r) {
    ComputeAngles(positions.address()[r], frequencies.address<float>(), count, scale,
                  angles.address<float>(r));
  });
}

void CpuDevice::Rope(Tensor angles, RopeStyle style, Tensor x) {
  context_.ForEachRow(x.rows(), x.heads() * x.cols(), [&](int r) {
    for (int head = 0; head < x.heads(); ++head)
      RotateHead(angles.address<float>(r), angles.cols() / 2, style, x.address<float>(r, head));
  });
}

void CpuDevice::StoreInCache(Tensor x, DeviceInts slots, const KvCache& cache, int first_col) {
  context_.ForEachRow(x.rows(), x.heads() * x.cols(), [&](int r) {
    const int slot = slots.address()[r];
    for (int head = 0; head < x.heads(); ++head) {
      WriteCacheRow(context_.row, x.address<float>(r, head), cache, {first_col, x.cols()},
                    CacheRow(cache, slot / kPageTokens, slot % kPageTokens, head));
    }
  });
}

}  // namespace moiety::cpu
