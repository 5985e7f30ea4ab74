// The host side of the operations on a residual of several streams.

#include "ops/cuda/cuda_device.h"
#include "ops/cuda/kernels/streams.h"

namespace moiety::cuda {

void CudaDevice::WeighStreams(Tensor streams, const HyperWeights& weights, Tensor logits) {
  context_.queue->Launch(
      {streams.rows()},
      WeighStreamsArgs{streams, weights.bias.address<float>(), weights.scales.address<float>(),
                       weights.norm_epsilon, weights.epsilon, weights.sinkhorn_iterations, logits});
}

void CudaDevice::MergeStreams(Tensor streams, Tensor weights, Tensor out) {
  context_.ForChunks(View(out).chunks(), MergeStreamsArgs{streams, weights, out});
}

void CudaDevice::WriteStreams(Tensor x, Tensor weights, Tensor mix, Tensor streams) {
  context_.ForChunks(View(x).chunks(), WriteStreamsArgs{x, weights, mix, streams});
}

void CudaDevice::ScoreStreams(Tensor keys, Tensor streams, Tensor out) {
  context_.queue->Launch({std::int64_t{streams.rows()} * streams.heads()},
                         ScoreStreamsArgs{keys, streams, out});
}

}  // namespace moiety::cuda
