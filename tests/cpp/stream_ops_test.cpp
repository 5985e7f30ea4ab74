// Conformance tests of the operations on a residual of several streams.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "device_test.h"

namespace moiety::test {
namespace {

// Returns the softmax of each row of a square matrix, plus epsilon, after Sinkhorn's iteration.
Doubles SinkhornOf(Doubles matrix, int size, int iterations, double epsilon) {
  const auto normalize = [&](bool by_row, double added) {
    Doubles sums(size, added);
    for (int i = 0; i < Count(matrix); ++i) sums[by_row ? i / size : i % size] += matrix[i];
    for (int i = 0; i < Count(matrix); ++i) matrix[i] /= sums[by_row ? i / size : i % size];
  };
  for (double& value : matrix) value = std::exp(value);
  normalize(/*by_row=*/true, 0);
  for (double& value : matrix) value += epsilon;
  for (int pass = 1; pass < 2 * iterations; ++pass) normalize(/*by_row=*/pass % 2 == 0, epsilon);
  return matrix;
}

TEST_P(DeviceTest, WeighStreamsMatchesAPlainLoop) {
  constexpr int kRows = 3;
  constexpr int kCols = 270;
  // Few iterations and large epsilons, so that each of them shows in the result.
  constexpr int kIterations = 3;
  constexpr float kEpsilon = 0.01F;
  constexpr float kNormEpsilon = 0.5F;
  const Floats scales = {0.5F, 1.5F, 3};
  for (const auto& [count, width] : {std::pair(3, 3), {2, 8}, {4, 24}, {5, 35}, {kMaxStreams, 80}}) {
    const Floats streams = Random(kRows * count * kCols, 2);
    const Floats logits = Random(kRows * width, 2);
    const Floats bias = Random(width);
    Doubles expected;
    for (int row = 0; row < kRows; ++row) {
      const Floats own = Slice(streams, row * count * kCols, count * kCols);
      const double rms =
          std::sqrt(std::inner_product(own.begin(), own.end(), own.begin(), 0.0) / Count(own) + kNormEpsilon);
      Doubles mix;
      for (int i = 0; i < width; ++i) {
        const double logit = logits[row * width + i] / rms * scales[std::min(i / count, 2)] + bias[i];
        if (i >= 2 * count) {
          mix.push_back(logit);
        } else {
          expected.push_back(i < count ? Logistic(logit) + kEpsilon : 2 * Logistic(logit));
        }
      }
      for (const double weight : SinkhornOf(mix, count, kIterations, kEpsilon)) expected.push_back(weight);
    }
    const Tensor weights = Put(logits, width);
    device().WeighStreams(Put(streams, count * kCols).SplitHeads(count),
                          {Put(bias, width), Put(scales, 3), kNormEpsilon, kEpsilon, kIterations}, weights);
    EXPECT_TRUE(Near(Get(weights), Narrowed(expected))) << count;
  }
}

TEST_P(DeviceTest, StreamsAreMergedAndWrittenAsDefined) {
  constexpr int kRows = 2;
  constexpr int kCols = 530;  // More than is mixed at a time.
  for (const int count : {3, kMaxStreams}) {
    const Floats streams = Random(kRows * count * kCols);
    const Floats gates = Random(kRows * count * kCols);
    const Floats x = Random(kRows * kCols);
    const Floats weights = Random(kRows * count);
    const Floats mix = Random(kRows * count * count);
    Doubles weighted(x.size());
    Doubles gated(x.size());
    Doubles added(streams.size());
    Doubles mixed(streams.size());
    for (int i = 0; i < Count(streams); ++i) {
      const int stream = i / kCols;  // Counted through all rows.
      const int row = stream / count;
      const int col = i % kCols;
      const double written = double{weights[stream]} * x[row * kCols + col];
      weighted[row * kCols + col] += double{weights[stream]} * streams[i];
      gated[row * kCols + col] += double{gates[i]} * streams[i];
      added[i] = streams[i] + written;
      mixed[i] += written;
      for (int j = 0; j < count; ++j)
        mixed[(row * count + j) * kCols + col] += double{mix[stream * count + j]} * streams[i];
    }
    const auto put_streams = [&](const Floats& values) {
      return Put(values, Count(values) / kRows).SplitHeads(count);
    };
    const Tensor out = Zeros(kRows, kCols);
    device().MergeStreams(put_streams(streams), put_streams(weights), out);
    EXPECT_TRUE(Near(Get(out), Narrowed(weighted)));
    device().MergeStreams(put_streams(streams), put_streams(gates), out);
    EXPECT_TRUE(Near(Get(out), Narrowed(gated)));
    for (const bool mixes : {false, true}) {
      const Tensor residual = put_streams(streams);
      device().WriteStreams(Put(x, kCols), Put(weights, count), mixes ? Put(mix, count * count) : Tensor(),
                            residual);
      EXPECT_TRUE(Near(Get(residual), Narrowed(mixes ? mixed : added))) << mixes;
    }
  }
}

TEST_P(DeviceTest, ScoreStreamsIsASignedRootWithAFloor) {
  constexpr int kStreams = 3;
  constexpr int kCols = 150;
  const Floats streams = Random(2 * kStreams * kCols);
  Floats keys;
  // Each key leans towards its stream or away from it. One is zero, and two give scores below the floor.
  for (const float factor : {1.0F, -2.0F, 0.0F, 1e-9F, -1e-9F, 0.5F}) {
    for (const float noise : Random(kCols)) keys.push_back(factor * (streams[keys.size()] + noise));
  }
  const Tensor out = Zeros(2, kStreams);
  device().ScoreStreams(Put(keys, kStreams * kCols).SplitHeads(kStreams),
                        Put(streams, kStreams * kCols).SplitHeads(kStreams), out);
  const Floats actual = Get(out);
  for (int i = 0; i < 2 * kStreams; ++i) {
    const float* key = &keys[i * kCols];
    const double score = std::inner_product(key, key + kCols, &streams[i * kCols], 0.0) / std::sqrt(kCols);
    const double expected = score == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(score), 1e-6)), score);
    EXPECT_NEAR(actual[i], expected, 1e-5 * std::abs(expected)) << i;
  }
}

}  // namespace
}  // namespace moiety::test
