// Conformance tests of the operations that carry a state, and of attention over what they compress.

#include <algorithm>
#include <cmath>
#include <complex>
#include <numeric>

#include "device_test.h"

namespace moiety::test {
namespace {

constexpr int kSteps = 45;

// The cuts of one sequence. Within a call, each segment goes on from the one before.
const std::vector<std::vector<std::vector<int>>> kCuts = {
    {{kSteps}}, {{1}, {2}, {3}, {17}, {20}, {21}, {kSteps}}, {{2, 16, 17}, {32, kSteps}}};

// Runs `operation` for each call of a cut. The states take turns in three slots, whose blocks hold two pieces
// each and start as NaN.
template <class Operation>
void Advance(DeviceTest& test, const std::vector<std::vector<int>>& calls, StateShape shape,
             const Operation& operation) {
  constexpr int kFirstPiece = 1;
  const int blocks = CeilDiv(kFirstPiece + shape.pieces, 2);
  std::vector<int> table(3 * blocks);
  std::iota(table.rbegin(), table.rend(), 0);
  const int block_floats = 2 * shape.piece_floats + 16;
  const DeviceSpan<float> pool = test.PutArray(Floats(table.size() * block_floats, NAN));
  StateArgs state{.blocks = test.PutArray(table),
                  .pool = {reinterpret_cast<std::byte*>(pool.address()), pool.size() * 4},
                  .block_bytes = block_floats * 4,
                  .shape = shape,
                  .first_piece = kFirstPiece};
  int position = 0;
  int slot = 0;
  for (const std::vector<int>& ends : calls) {
    std::vector<StateSegment> segments;
    for (const int end : ends) {
      const int source = slot;
      slot = end == 17 ? slot : (slot + 1) % 3;  // As the second micro-batch does, one goes on in place.
      segments.push_back(
          {position, end - position, position, 0, source * blocks, slot * blocks, segments.empty() ? 0 : 1});
      position = end;
    }
    state.segments = test.PutArray(segments);
    operation(state);
  }
}

TEST_P(DeviceTest, ConvolveMatchesAPlainLoopWithTheSameBitsForAnyCut) {
  constexpr int kTaps = 4;
  for (const auto& [channels, dilation] : {std::pair(21, 3), {300, 1}}) {
    const Floats x = Random(kSteps * channels);
    const Floats taps = Random(kTaps * channels);
    Doubles expected(x.size());
    for (int i = 0; i < Count(x); ++i) {
      for (int back = 0; back < kTaps && i >= back * dilation * channels; ++back)
        expected[i] +=
            double{taps[(kTaps - 1 - back) * channels + i % channels]} * x[i - back * dilation * channels];
      expected[i] *= Logistic(expected[i]);
    }
    const Convolution convolution{Put(taps, channels), dilation};
    const Tensor input = Put(x, channels);
    std::vector<Floats> results;
    for (const auto& cut : kCuts) {
      const Tensor out = Zeros(kSteps, channels);
      Advance(*this, cut, convolution.state(),
              [&](const StateArgs& state) { device().Convolve(input, convolution, state, out); });
      results.push_back(Get(out));
      EXPECT_EQ(results.back(), results.front());
    }
    EXPECT_TRUE(Near(results.front(), Narrowed(expected)));
  }
}

TEST_P(DeviceTest, DecaysMatchBothFormulas) {
  constexpr int kCols = 37;
  const Floats logits = Random(5 * kCols, 8);
  const Floats bias = Random(kCols);
  Floats rates = Random(kCols);
  for (float& rate : rates) rate = std::exp(rate);
  for (const std::optional<float> bound : {std::optional<float>(), std::optional(-5.0F)}) {
    const Tensor decays = Put(logits, kCols);
    device().Decays({Put(bias, kCols), Put(rates, kCols), bound}, decays);
    const Floats actual = Get(decays);
    for (int i = 0; i < Count(logits); ++i) {
      const double x = logits[i] + bias[i % kCols];
      const double rate = rates[i % kCols];
      EXPECT_NEAR(actual[i], std::exp(bound ? *bound * Logistic(rate * x) : -rate * std::log1p(std::exp(x))),
                  3e-7);
    }
  }
}

TEST_P(DeviceTest, DeltaRuleMatchesAPlainLoopWithTheSameBitsForAnyCut) {
  constexpr int kHeads = 4;
  constexpr int kValue = 41;
  const Floats values = Random(kSteps * kHeads * kValue);
  const auto fractions = [&](int count, float offset) {
    Floats result = Random(count);
    for (float& value : result) value = static_cast<float>(Logistic(value + offset));
    return result;
  };
  const Floats betas = fractions(kSteps * kHeads, 0);
  for (const auto& [key_cols, decay_cols] : {std::pair(19, 1), {128, 128}, {150, 150}}) {
    const Floats queries = Random(kSteps * 2 * key_cols);
    const Floats keys = Random(kSteps * 2 * key_cols, 1 / std::sqrt(static_cast<float>(key_cols)));
    const Floats decays = fractions(kSteps * kHeads * decay_cols, 3);
    Doubles expected(values.size());
    for (int column = 0; column < kHeads * kValue; ++column) {
      const int head = column / kValue;
      Doubles state(key_cols);
      for (int t = 0; t < kSteps; ++t) {
        const float* key = &keys[(t * 2 + head / 2) * key_cols];
        for (int i = 0; i < key_cols; ++i)
          state[i] *= decays[(t * kHeads + head) * decay_cols + i % decay_cols];
        const double error =
            values[t * kHeads * kValue + column] - std::inner_product(state.begin(), state.end(), key, 0.0);
        for (int i = 0; i < key_cols; ++i) state[i] += key[i] * betas[t * kHeads + head] * error;
        expected[t * kHeads * kValue + column] =
            std::inner_product(state.begin(), state.end(), &queries[(t * 2 + head / 2) * key_cols], 0.0);
      }
    }
    const DeltaInputs in{Put(queries, 2 * key_cols).SplitHeads(2), Put(keys, 2 * key_cols).SplitHeads(2),
                         Put(values, kHeads * kValue).SplitHeads(kHeads),
                         Put(decays, kHeads * decay_cols).SplitHeads(kHeads), Put(betas, kHeads)};
    std::vector<Floats> results;
    for (const auto& cut : kCuts) {
      UseThreads(1 + Count(results));
      const Tensor out = Zeros(kSteps, kHeads * kValue).SplitHeads(kHeads);
      Advance(*this, cut, DeltaInputs::State(kHeads, key_cols, kValue),
              [&](const StateArgs& state) { device().DeltaRule(in, state, out); });
      results.push_back(Get(out));
      EXPECT_EQ(results.back(), results.front());
    }
    EXPECT_TRUE(Near(results.front(), Narrowed(expected)));
  }
}

TEST_P(DeviceTest, PooledEntriesMatchAPlainLoopWithTheSameBitsForAnyCut) {
  constexpr int kCols = 21;
  for (const auto& [group, overlapping] : {std::pair(4, true), {3, false}, {20, false}}) {
    const int ratio = group;
    const int width = overlapping ? 2 * kCols : kCols;
    const Floats values = Random(kSteps * width);
    const Floats logits = Random(kSteps * width, 3);
    const Floats bias = Random(ratio * width);
    const Pooling pooling{.cols = kCols, .overlaps = overlapping, .bias = Put(bias, width)};
    const DeviceInts pages = PutArray(std::vector{0, 1, 2});
    std::vector<Floats> results;
    for (const auto& cut : kCuts) {
      const KvCache cache{.rows = Zeros(3 * kPageTokens, kCols), .key_cols = kCols, .ratio = ratio};
      Advance(*this, cut, pooling.state(), [&](const StateArgs& state) {
        device().StorePooled(Put(values, width), Put(logits, width), pooling, state, pages, cache);
      });
      results.push_back(Get(cache.rows));
      EXPECT_EQ(results.back(), results.front());
    }
    for (int first = 0; first + ratio <= kSteps; first += ratio) {
      Doubles expected(kCols);
      for (int col = 0; col < kCols; ++col) {
        double total = 0;
        for (int t = overlapping ? std::max(0, first - ratio) : first; t < first + ratio; ++t) {
          const int at = t < first ? col : width - kCols + col;
          const double weight = std::exp(double{logits[t * width + at]} + bias[t % ratio * width + at]);
          expected[col] += weight * values[t * width + at];
          total += weight;
        }
        expected[col] /= total;
      }
      const int last = first + ratio - 1;
      const int row = last / kPageTokens * kPageTokens + last % kPageTokens / ratio;
      EXPECT_TRUE(Near(Slice(results.front(), row * kCols, kCols), Narrowed(expected)))
          << ratio << " " << first;
    }
  }
}

TEST_P(DeviceTest, APlainMeanIsNormalizedAndRotatedAndAReplayStoresNoEntry) {
  constexpr int kCols = 300;
  constexpr int kRatio = 4;
  constexpr int kRotated = kCols - 6;
  constexpr int kReplayed = 17;  // The end of the second call of the cut, in the middle of a group.
  const Floats values = Random(kSteps * kCols);
  const Floats gain = Random(kCols);
  const Floats frequencies = {1, 0.25F, 0.015625F};
  const std::vector pages = {2, 0, 1};
  for (const RopeStyle style : {RopeStyle::kHalves, RopeStyle::kPairs}) {
    const Pooling pooling{.cols = kCols,
                          .gain = Put(gain, kCols),
                          .epsilon = 0.1F,
                          .frequencies = Put(frequencies, 3),
                          .amplitude = 1.5F,
                          .style = style,
                          .first_rotated_col = kRotated};
    const KvCache cache{.rows = Zeros(3 * kPageTokens, kCols, storage()), .key_cols = kCols, .ratio = kRatio};
    Advance(*this, {{2}, {kReplayed, kSteps}}, pooling.state(), [&](StateArgs state) {
      std::vector<StateSegment> segments = GetArray(state.segments);
      segments.front().replays = 1;
      state.segments = PutArray(segments);
      device().StorePooled(Put(values, kCols), {}, pooling, state, PutArray(pages), cache);
    });

    Floats expected(3 * kPageTokens * kCols);
    for (int first = kReplayed / kRatio * kRatio; first + kRatio <= kSteps; first += kRatio) {
      Doubles entry(kCols);
      for (int i = 0; i < kRatio * kCols; ++i) entry[i % kCols] += double{values[first * kCols + i]} / kRatio;
      const double rms =
          std::sqrt(std::inner_product(entry.begin(), entry.end(), entry.begin(), 0.0) / kCols + 0.1);
      for (int col = 0; col < kCols; ++col) entry[col] *= gain[col] / rms;
      for (int j = 0; j < 3; ++j) {
        double& real = entry[kRotated + (style == RopeStyle::kPairs ? 2 * j : j)];
        double& imaginary = (&real)[style == RopeStyle::kPairs ? 1 : 3];
        const auto turned = std::complex(real, imaginary) * std::polar(1.5, first * double{frequencies[j]});
        real = turned.real();
        imaginary = turned.imag();
      }
      const int row = pages[first / kPageTokens] * kPageTokens + first % kPageTokens / kRatio;
      std::ranges::copy(Narrowed(entry), expected.begin() + row * kCols);
    }
    // A value that lies near a tie may round to the other BF16.
    EXPECT_TRUE(Near(Get(cache.rows), Stored(expected), storage() == DType::kF32 ? 1e-5 : 5e-4));
  }
}

TEST_P(DeviceTest, OneSoftmaxSpansAWindowAndCompressedEntries) {
  constexpr int kCols = 7;  // Odd, so that no back end rounds the queries.
  constexpr int kWindow = 5;
  constexpr int kRatio = 4;
  const Floats recent = Random(3 * kPageTokens * kCols);
  const Floats entries = Random(3 * kPageTokens * kCols);
  const Floats queries = Random(kSteps * kCols);
  AttentionArgs args{.segments = PutArray<AttentionSegment>({{0, kSteps, 0, 0}}),
                     .pages = PutArray(std::vector{0, 1, 2}),
                     .cache = {Put(recent, kCols), 1, kCols, 0, kCols},
                     .window = kWindow,
                     .log_sums = Zeros(kSteps, 1)};
  const Tensor out = Zeros(kSteps, kCols);
  device().PagedAttention(Put(queries, kCols), args, out);
  args.cache.rows = Put(entries, kCols);
  args.cache.ratio = kRatio;
  args.window = 0;
  args.resumes = true;
  device().PagedAttention(Put(queries, kCols), args, out);

  for (int t = 0; t < kSteps; ++t) {
    std::vector<const float*> rows;
    for (int p = std::max(0, t + 1 - kWindow); p <= t; ++p) rows.push_back(&recent[p * kCols]);
    for (int j = 0; j < (t + 1) / kRatio; ++j)
      rows.push_back(&entries[(j / 4 * kPageTokens + j % 4) * kCols]);
    Doubles expected(kCols);
    double total = 0;
    for (const float* row : rows) {
      const double weight = std::exp(std::inner_product(row, row + kCols, &queries[t * kCols], 0.0));
      for (int col = 0; col < kCols; ++col) expected[col] += weight * row[col];
      total += weight;
    }
    for (double& value : expected) value /= total;
    EXPECT_TRUE(Near(Slice(Get(out), t * kCols, kCols), Narrowed(expected))) << t;
  }
}

}  // namespace
}  // namespace moiety::test
