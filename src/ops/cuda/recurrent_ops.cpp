// The host side of the recurrent operations.

#include <algorithm>

#include "ops/cuda/cuda_device.h"
#include "ops/cuda/kernels/recurrent.h"

namespace moiety::cuda {
namespace {

// Returns a block for each piece of each segment.
Grid StateGrid(const StateArgs& state) { return {state.segments.size() * state.shape.pieces}; }

// Returns that grid with slabs along y, for work that comes in tasks of `task_rows` rows. The host does not
// read the segments, so it allows for the longest that the rows leave room for: in a decode step, one row.
Grid SlabGrid(const Gpu& gpu, const StateArgs& state, int rows, int task_rows) {
  const std::int64_t longest = std::max<std::int64_t>(1, rows - state.segments.size() + 1);
  const std::int64_t blocks = gpu.Blocks(CeilDiv(longest, task_rows) * state.shape.pieces);
  // Short segments' slabs have nothing to do, so a batch with many of those gets fewer.
  const std::int64_t most = std::max<std::int64_t>(8, 512 / std::max<std::int64_t>(1, state.segments.size()));
  return {StateGrid(state).x, static_cast<int>(std::min(CeilDiv(blocks, state.shape.pieces), most))};
}

}  // namespace

void CudaDevice::Convolve(Tensor x, const Convolution& convolution, const StateArgs& state, Tensor out) {
  context_.queue->Launch(
      SlabGrid(context_.gpu, state, x.rows(), ConvolveArgs::kTileRows),
      ConvolveArgs{x, convolution.taps, convolution.dilation, convolution.piece_channels(), state, out});
}

void CudaDevice::Decays(const DecayWeights& weights, Tensor logits) {
  context_.ForChunks(View(logits).chunks(),
                     DecaysArgs{weights.bias.address<float>(), weights.rates.address<float>(),
                                weights.lower_bound.has_value(), weights.lower_bound.value_or(0), logits});
}

void CudaDevice::DeltaRule(const DeltaInputs& in, const StateArgs& state, Tensor out) {
  constexpr int kMostKeyCols = WideDeltaRuleArgs::kKernel.threads;
  if (in.keys.cols() > kMostKeyCols)
    Fail("the delta rule takes keys of up to {} columns on a GPU, not {}", kMostKeyCols, in.keys.cols());
  const DeltaArgs args{in.queries, in.keys, in.values, in.decays, in.betas, state, out};
  if (in.keys.cols() <= DeltaRuleArgs::kKernel.threads) {
    context_.queue->Launch(StateGrid(state), DeltaRuleArgs{args});
  } else {
    context_.queue->Launch(StateGrid(state), WideDeltaRuleArgs{args});
  }
}

void CudaDevice::StorePooled(Tensor values, Tensor logits, const Pooling& pooling, const StateArgs& state,
                             DeviceInts pages, const KvCache& cache) {
  if (pooling.cols > StorePooledArgs::kMaxCols) {
    Fail("a compressed cache has up to {} columns on a GPU, not {}", StorePooledArgs::kMaxCols, pooling.cols);
  }
  context_.queue->Launch(
      SlabGrid(context_.gpu, state, values.rows(), cache.ratio),
      StorePooledArgs{.values = values,
                      .logits = logits,
                      .bias = pooling.bias,
                      .cols = pooling.cols,
                      .open_groups = pooling.overlaps ? 2 : 1,
                      .ratio = cache.ratio,
                      .gain = pooling.gain.empty() ? nullptr : pooling.gain.address<float>(),
                      .epsilon = pooling.epsilon,
                      .frequencies = pooling.frequencies,
                      .amplitude = pooling.amplitude,
                      .style = pooling.style,
                      .first_rotated_col = pooling.first_rotated_col,
                      .state = state,
                      .pages = pages.address(),
                      .cache = cache.rows,
                      .page_bytes = cache.page_bytes,
                      .inverse_scale = cache.rows.dtype() == DType::kF8E4M3 ? 1 / cache.ScaleAt(0) : 1});
}

}  // namespace moiety::cuda
