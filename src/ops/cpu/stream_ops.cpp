// The operations on a residual of several streams.

#include <algorithm>
#include <cmath>

#include "ops/cpu/cpu_device.h"

namespace moiety::cpu {
namespace {

float SigmoidOf(float x) { return 1 / (1 + std::exp(-x)); }

// Divides each of a square matrix's rows, or with the strides swapped each column, by its sum plus epsilon.
void NormalizeLines(float* matrix, int size, int line_stride, int stride, float epsilon) {
  for (int line = 0; line < size; ++line) {
    float* values = matrix + line * line_stride;
    float sum = 0;
    for (int i = 0; i < size; ++i) sum += values[i * stride];
    for (int i = 0; i < size; ++i) values[i * stride] /= sum + epsilon;
  }
}

// Turns logits into a nearly doubly stochastic matrix: a softmax of each row, then Sinkhorn's iteration.
void Sinkhorn(float* matrix, int size, const HyperWeights& weights) {
  for (int row = 0; row < size; ++row) {
    const std::span logits(matrix + row * size, size);
    const float largest = std::ranges::max(logits);
    for (float& value : logits) value = std::exp(value - largest);
  }
  NormalizeLines(matrix, size, size, 1, 0);
  for (float& value : std::span(matrix, size * size)) value += weights.epsilon;
  for (int i = 0; i < weights.sinkhorn_iterations; ++i) {
    if (i > 0) NormalizeLines(matrix, size, size, 1, weights.epsilon);
    NormalizeLines(matrix, size, 1, size, weights.epsilon);
  }
}

}  // namespace

void CpuDevice::WeighStreams(Tensor streams, const HyperWeights& weights, Tensor logits) {
  const int count = streams.heads();
  context_.ForEachRow(streams.rows(), count * streams.cols(), [&](int r) {
    float squares = 0;
    for (int i = 0; i < count; ++i)
      squares += context_.row.dot(streams.address<float>(r, i), streams.address<float>(r, i), streams.cols());
    const float norm =
        1 / std::sqrt(squares / static_cast<float>(count * streams.cols()) + weights.norm_epsilon);
    auto* row = logits.address<float>(r);
    for (int i = 0; i < logits.cols(); ++i) {
      const int part = std::min(i / count, 2);
      const float logit =
          row[i] * norm * weights.scales.address<float>()[part] + weights.bias.address<float>()[i];
      row[i] = part == 0 ? SigmoidOf(logit) + weights.epsilon : part == 1 ? 2 * SigmoidOf(logit) : logit;
    }
    if (logits.cols() > count) Sinkhorn(row + 2 * count, count, weights);
  });
}

void CpuDevice::MergeStreams(Tensor streams, Tensor weights, Tensor out) {
  context_.ForEachRow(streams.rows(), streams.heads() * streams.cols(), [&](int r) {
    auto* sum = out.address<float>(r);
    std::fill_n(sum, out.cols(), 0.0F);
    for (int i = 0; i < streams.heads(); ++i) {
      const auto* weight = weights.address<float>(r, i);
      if (weights.cols() == 1) {
        context_.row.accumulate(streams.address(r, i), DType::kF32, *weight, out.cols(), sum);
      } else {
        context_.row.multiply_add(streams.address<float>(r, i), weight, out.cols(), sum);
      }
    }
  });
}

void CpuDevice::WriteStreams(Tensor x, Tensor weights, Tensor mix, Tensor streams) {
  constexpr int kMixedCols = 512;
  const int count = streams.heads();
  context_.ForEachRow(x.rows(), (mix.empty() ? 1 : count) * count * x.cols(), [&](int r) {
    for (int first = 0; first < x.cols(); first += kMixedCols) {
      const int cols = std::min(kMixedCols, x.cols() - first);
      const auto stream = [&](int i) { return streams.address<float>(r, i) + first; };
      const auto add = [&](const float* source, float weight, int j) {
        context_.row.accumulate(source, DType::kF32, weight, cols, stream(j));
      };
      if (!mix.empty()) {
        float before[kMaxStreams][kMixedCols];
        for (int i = 0; i < count; ++i) {
          std::copy_n(stream(i), cols, before[i]);
          std::fill_n(stream(i), cols, 0.0F);
        }
        for (int i = 0; i < count * count; ++i) add(before[i / count], mix.address<float>(r)[i], i % count);
      }
      for (int j = 0; j < count; ++j) add(x.address<float>(r) + first, weights.address<float>(r)[j], j);
    }
  });
}

void CpuDevice::ScoreStreams(Tensor keys, Tensor streams, Tensor out) {
  context_.ForEachRow(streams.rows(), streams.heads() * streams.cols(), [&](int r) {
    for (int i = 0; i < streams.heads(); ++i) {
      const float score =
          context_.row.dot(keys.address<float>(r, i), streams.address<float>(r, i), keys.cols()) /
          std::sqrt(static_cast<float>(keys.cols()));
      out.address<float>(r)[i] =
          score == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(score), 1e-6F)), score);
    }
  });
}

}  // namespace moiety::cpu
