// The host side of the row-wise operations and of sampling.

#include "ops/cuda/cuda_device.h"
#include "ops/cuda/kernels/rows.h"
#include "ops/cuda/kernels/sampling.h"

namespace moiety::cuda {

void CudaDevice::Embed(const Matrix& table, int first_token, DeviceInts tokens, float scale, Tensor out) {
  context_.ForChunks(View(out).chunks(), EmbedArgs{table, first_token, tokens.address(), scale, out});
}

void CudaDevice::Copy(Tensor source, Tensor target) {
  View written = target;
  written.rows = source.rows();
  written.heads = source.heads();
  written.cols = source.cols();
  context_.ForChunks(written.chunks(), CopyRowsArgs{source, written});
}

void CudaDevice::GatherRows(Tensor source, DeviceInts rows, Tensor target) {
  context_.ForChunks(View(target).chunks(), CopyRowsArgs{source, target, rows.address()});
}

void CudaDevice::Clamp(Tensor x, float limit) { context_.ForChunks(View(x).chunks(), ClampArgs{x, limit}); }

void CudaDevice::GateRows(Tensor logits, Tensor x) {
  context_.ForChunks(View(x).chunks(), GateRowsArgs{logits, x});
}

void CudaDevice::Apply(const Pointwise& f, Tensor x) {
  context_.ForChunks(View(x).chunks(), ApplyPointwiseArgs{f, x, /*gates=*/false, x});
}

void CudaDevice::Gate(const Pointwise& f, Tensor gates, Tensor x) {
  context_.ForChunks(View(x).chunks(), ApplyPointwiseArgs{f, gates, /*gates=*/true, x});
}

void CudaDevice::Add(Tensor x, float scale, Tensor sum) {
  context_.ForChunks(View(x).chunks(), AddRowsArgs{x, scale, sum});
}

void CudaDevice::Normalize(Tensor x, const NormWeights& norm, Tensor out) {
  if (x.heads() == 1 || !norm.bias.empty()) return AddAndNormalize(x, {}, 0, norm, out);
  context_.ForChunks(std::int64_t{x.rows()} * x.heads(),
                     NormalizeHeadsArgs{x, norm.gain.address<float>(), norm.epsilon, out});
}

void CudaDevice::AddAndNormalize(Tensor residual, Tensor delta, float delta_scale, const NormWeights& norm,
                                 Tensor out) {
  const float* bias = norm.bias.empty() ? nullptr : norm.bias.address<float>();
  context_.queue->Launch(
      {std::int64_t{residual.rows()} * residual.heads()},
      NormalizeArgs{residual, delta, delta_scale, norm.gain.address<float>(), bias, norm.epsilon, out});
}

void CudaDevice::RopeAngles(DeviceInts positions, Tensor frequencies, float scale, Tensor angles) {
  context_.ForChunks(View(angles).chunks(),
                     RopeAnglesArgs{positions.address(), frequencies.address<float>(), scale, angles});
}

void CudaDevice::Rope(Tensor angles, RopeStyle style, Tensor x) {
  context_.ForChunks(View(x).chunks(), RopeArgs{angles, style, x});
}

void CudaDevice::StoreInCache(Tensor x, DeviceInts slots, const KvCache& cache, int first_col) {
  const float scale = cache.rows.dtype() == DType::kF8E4M3 ? cache.ScaleAt(first_col) : 1;
  context_.ForChunks(View(x).chunks(),
                     StoreInCacheArgs{x, slots.address(), cache.rows.Cols(first_col, x.cols()),
                                      cache.page_bytes, 1 / scale});
}

void CudaDevice::SampleTokens(Tensor logits, std::span<const SamplerArgs> samplers, std::int32_t* tokens) {
  Arena scratch = context_.Scratch();
  const DeviceInts sampled = scratch.Take<std::int32_t>(logits.rows());
  context_.queue->Launch({logits.rows()},
                         SampleTokensArgs{logits, context_.Put(samplers, scratch), sampled.address()});
  Download(sampled, tokens);
}

}  // namespace moiety::cuda
