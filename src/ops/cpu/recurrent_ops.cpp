// The recurrent operations. A task advances one piece of one sequence's state through all of its rows.

#include <algorithm>
#include <functional>

#include "ops/cpu/cache_reader.h"
#include "ops/cpu/rotation.h"

namespace moiety::cpu {
namespace {

// One piece of a state before and after a segment.
struct StateStep {
  const StateSegment& segment;
  int piece;
  const float* source;
  float* target;  // May be `source`.
};

float* PieceOf(const StateArgs& state, int slot, int piece) {
  const std::int64_t per_block = state.block_bytes / state.shape.piece_bytes();
  const int index = state.first_piece + piece;
  const std::int32_t block = state.blocks.address()[slot + index / per_block];
  return reinterpret_cast<float*>(state.pool.address() + block * state.block_bytes +
                                  index % per_block * state.shape.piece_bytes());
}

// Calls body(step, scratch) for every piece and segment. The segments of one sequence come in order.
void ForEachStateStep(const Context& context, const StateArgs& state,
                      FunctionRef<void(const StateStep&, Arena)> body) {
  const std::span segments(state.segments.address(), state.segments.size());
  const int tasks = Count(segments) * state.shape.pieces;
  context.pool.Run({tasks, tasks * state.shape.piece_bytes()}, [&](int task, int thread) {
    const int piece = task % state.shape.pieces;
    auto segment = segments.begin() + task / state.shape.pieces;
    if (segment->continues != 0) return;
    do {
      float* target = PieceOf(state, segment->target, piece);
      const bool starts = segment->first_position == 0;
      if (starts) std::fill_n(target, state.shape.piece_floats, 0.0F);
      body({*segment, piece, starts ? target : PieceOf(state, segment->source, piece), target},
           context.ThreadScratch(thread));
    } while (++segment != segments.end() && segment->continues != 0);
  });
}

FloatRows RowsFrom(Tensor tensor, int first_row, int head = 0, int first_col = 0) {
  return {tensor.address<float>(first_row, head) + first_col, tensor.row_bytes() / SizeOf(DType::kF32)};
}

// Turns the online softmax of a complete group into its entry.
void FinishEntry(const RowKernels& kernels, const Pooling& pooling, FloatRows softmax, int first_position,
                 Arena scratch, float* entry) {
  std::transform(softmax[2], softmax[2] + pooling.cols, softmax[1], entry, std::divides());
  if (!pooling.gain.empty())
    kernels.rms_norm(entry, pooling.gain.address<float>(), pooling.epsilon, pooling.cols, entry);
  const int count = pooling.frequencies.cols();
  float* angles = scratch.Take<float>(2 * count).address();
  ComputeAngles(first_position, pooling.frequencies.address<float>(), count, pooling.amplitude, angles);
  RotateHead(angles, count, pooling.style, entry + pooling.first_rotated_col);
}

}  // namespace

void CpuDevice::Convolve(Tensor x, const Convolution& convolution, const StateArgs& state, Tensor out) {
  const int taps = convolution.taps.rows();
  const int history = convolution.history();
  const int stride = convolution.piece_channels();
  ForEachStateStep(context_, state, [&](const StateStep& step, const Arena&) {
    const int first = step.piece * stride;
    const int channels = std::min(stride, x.cols() - first);
    const FloatRows rows = RowsFrom(x, step.segment.first_row, 0, first);
    const auto input = [&](int row) { return row < 0 ? step.source + (history + row) * stride : rows[row]; };
    for (int row = 0; row < step.segment.rows; ++row) {
      const float* inputs[Convolution::kMaxTaps];
      for (int tap = 0; tap < taps; ++tap) inputs[tap] = input(row - (taps - 1 - tap) * convolution.dilation);
      context_.recurrent.convolve(std::span(inputs, taps), RowsFrom(convolution.taps, 0, 0, first), channels,
                                  out.address<float>(step.segment.first_row + row) + first);
    }
    for (int i = 0; i < history; ++i)
      std::copy_n(input(step.segment.rows - history + i), channels, step.target + i * stride);
  });
}

void CpuDevice::Decays(const DecayWeights& weights, Tensor logits) {
  constexpr int kCostOfADecay = 8;
  context_.ForEachRow(logits.rows(), kCostOfADecay * logits.cols(), [&](int r) {
    context_.recurrent.decays(weights, logits.cols(), logits.address<float>(r));
  });
}

void CpuDevice::DeltaRule(const DeltaInputs& in, const StateArgs& state, Tensor out) {
  const int strips = CeilDiv(in.values.cols(), DeltaInputs::kStripCols);
  const int heads_per_key = in.values.heads() / in.keys.heads();
  ForEachStateStep(context_, state, [&](const StateStep& step, Arena scratch) {
    const int head = step.piece / strips;
    const int col = step.piece % strips * DeltaInputs::kStripCols;
    const int row = step.segment.first_row;
    context_.recurrent.delta_rule({.rows = step.segment.rows,
                                   .key_cols = in.keys.cols(),
                                   .cols = std::min(DeltaInputs::kStripCols, in.values.cols() - col),
                                   .decays_by_col = in.decays.cols() > 1,
                                   .queries = RowsFrom(in.queries, row, head / heads_per_key),
                                   .keys = RowsFrom(in.keys, row, head / heads_per_key),
                                   .values = RowsFrom(in.values, row, head, col),
                                   .decays = RowsFrom(in.decays, row, head),
                                   .betas = RowsFrom(in.betas, row, 0, head),
                                   .out = RowsFrom(out, row, head, col),
                                   .source = step.source,
                                   .work = scratch.Take<float>(state.shape.piece_floats).address(),
                                   .target = step.target});
  });
}

void CpuDevice::StorePooled(Tensor values, Tensor logits, const Pooling& pooling, const StateArgs& state,
                            DeviceInts pages, const KvCache& cache) {
  const int floats = pooling.softmax_floats();
  const int groups = pooling.overlaps ? 2 : 1;
  ForEachStateStep(context_, state, [&](const StateStep& step, Arena scratch) {
    if (step.source != step.target) std::copy_n(step.source, groups * floats, step.target);
    // The softmax of the unfinished group comes first, and then any of the next.
    const auto softmax = [&](int group) { return FloatRows{step.target + group * floats, floats / 3}; };
    float* entry = scratch.Take<float>(pooling.cols).address();
    for (int i = 0; i < step.segment.rows; ++i) {
      const int row = step.segment.first_row + i;
      const int position = step.segment.first_position + i;
      const int place = position % cache.ratio;
      for (int group = 0; group < groups; ++group) {
        const int col = (groups - 1 - group) * pooling.cols;
        context_.recurrent.pool(values.address<float>(row) + col,
                                logits.empty() ? nullptr : logits.address<float>(row) + col,
                                logits.empty() ? nullptr : pooling.bias.address<float>(place) + col,
                                pooling.cols, softmax(group));
      }
      if (place + 1 < cache.ratio) continue;
      if (step.segment.replays == 0) {
        FinishEntry(context_.row, pooling, softmax(0), position - place, scratch, entry);
        WriteCacheRow(context_.row, entry, cache, {0, pooling.cols},
                      EntryRow(cache, pages.address(), step.segment.first_page, position / cache.ratio, 0));
      }
      if (pooling.overlaps) std::copy_n(softmax(1).data, floats, softmax(0).data);
      std::fill_n(softmax(groups - 1).data, floats, 0.0F);
    }
  });
}

}  // namespace moiety::cpu
