// Conformance tests of row operations and routing: copies, norms, RoPE, top-k and grouping by expert.

#include <cmath>
#include <complex>
#include <functional>
#include <limits>
#include <numeric>
#include <set>

#include "device_test.h"

namespace moiety::test {
namespace {

TEST_P(DeviceTest, CopyRoundsToNearestEven) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const Floats values = {1 + 0x1p-8F, 1 + 0x3p-8F, -1 - 0x1.01p-8F, 3.4e38F, -kInfinity, 0, 2, 3, 0x1p-130F};
  const Floats rounded = {1, 1 + 0x1p-6F, -1 - 0x1p-7F, kInfinity, -kInfinity, 0, 2, 3, 0x1p-130F};
  EXPECT_EQ(Get(Put(values, 9, DType::kBF16)), rounded);
  EXPECT_TRUE(std::isnan(Get(Put({std::bit_cast<float>(0x7FFFFFFF)}, 1, DType::kBF16))[0]));
}

TEST_P(DeviceTest, ScaledRowsHaveAScaleForEach128Columns) {
  constexpr int kCols = 131;
  Floats values = Random(2 * kCols);
  for (const DType dtype : {DType::kScaledF8, DType::kScaledI8}) {
    Floats expected;
    for (int i = 0; i < 2 * kCols; ++i) {
      const bool is_tail = i % kCols >= 128;
      const float scale = is_tail ? 0x1p-2F : 0x1p-4F;
      if (i % kCols % 128 == 0) values[i] = scale * (dtype == DType::kScaledF8 ? -448 : -127);
      expected.push_back(scale * (dtype == DType::kScaledF8 ? NearestFp8(values[i] / scale)
                                                            : std::nearbyint(values[i] / scale)));
    }
    EXPECT_EQ(Get(Put(values, kCols, dtype)), expected);
    EXPECT_TRUE(std::isnan(Get(Put({1, std::nanf("")}, 2, dtype))[1]));
  }
}

TEST_P(DeviceTest, LayerNormClampAndGateMatchTheirDefinitions) {
  const Tensor x = Put({1, 3, -5, 5}, 4);
  device().Normalize(x.SplitHeads(2), {Put({2, 3}, 2), 0, Put({1, 0.5F}, 2)}, x.SplitHeads(2));
  EXPECT_TRUE(Near(Get(x), {-1, 3.5F, -1, 3.5F}));
  device().Clamp(x.Cols(0, 2), 0.5F);
  device().GateRows(Put({std::log(3.0F)}, 1), x);
  EXPECT_TRUE(Near(Get(x), {-0.375F, 0.375F, -0.75F, 2.625F}));
}

TEST_P(DeviceTest, AddAndNormalizeMatchesAPlainLoop) {
  for (const int cols : {1, 8, 203}) {
    Floats sum = Random(cols);
    const Floats delta = Random(cols);
    const Floats gain = Random(cols);
    const Tensor residual = Put(sum, cols);
    const Tensor out = Put(delta, cols);
    device().AddAndNormalize(residual, out, 0.25F, {Put(gain, cols), 0.01F}, out);

    double squares = 0;
    for (int i = 0; i < cols; ++i) squares += std::pow(sum[i] += 0.25F * delta[i], 2);
    Floats normed(cols);
    for (int i = 0; i < cols; ++i)
      normed[i] = static_cast<float>(sum[i] * gain[i] / std::sqrt(squares / cols + 0.01));
    EXPECT_EQ(Get(residual), sum);
    EXPECT_TRUE(Near(Get(out), normed));
    device().Normalize(residual, {Put(gain, cols), 0.01F}, residual);
    EXPECT_EQ(Get(residual), Get(out));
  }
}

TEST_P(DeviceTest, PointwiseFunctionsMatchTheirDefinitions) {
  using Function = Pointwise::Function;
  const std::vector<std::pair<Function, std::function<double(double)>>> definitions = {
      {Function::kIdentity, [](double x) { return x; }},
      {Function::kSigmoid, Logistic},
      {Function::kSilu, [](double x) { return x * Logistic(x); }},
      {Function::kTanh, [](double x) { return std::tanh(x); }}};
  const Floats x = Random(2 * 19, 4);
  const Floats factors = Random(2 * 19);
  for (const auto& [function, definition] : definitions) {
    Doubles applied(x.size());
    Doubles gated(x.size());
    for (int i = 0; i < Count(x); ++i) gated[i] = factors[i] * (applied[i] = 3 * definition(0.5 * x[i]));
    const Tensor first = Put(x, 19);
    const Tensor second = Put(factors, 19);
    device().Gate({function, 0.5F, 3}, first, second);
    device().Apply({function, 0.5F, 3}, first);
    EXPECT_TRUE(Near(Get(first), Narrowed(applied)));
    EXPECT_TRUE(Near(Get(second), Narrowed(gated)));
  }
}

TEST_P(DeviceTest, NormalizeAndGateKeepToTheirColumnsOfEachHead) {
  constexpr int kHeads = 3;
  constexpr int kCols = 150;
  const Floats values = Random(2 * kHeads * 2 * kCols);
  const Floats gain = Random(kCols);
  // As in gated attention, each head's values are followed by their gates.
  const Tensor both = Put(values, kHeads * 2 * kCols).SplitHeads(kHeads);
  const Tensor x = both.Cols(0, kCols);
  device().Normalize(x, {Put(gain, kCols), 0.1F}, x);
  device().Gate({Pointwise::Function::kSigmoid}, both.Cols(kCols, kCols), x);

  Doubles expected(values.begin(), values.end());
  for (auto head = expected.begin(); head != expected.end(); head += 2 * kCols) {
    const double rms = std::sqrt(std::inner_product(head, head + kCols, head, 0.0) / kCols + 0.1);
    for (int col = 0; col < kCols; ++col) head[col] *= gain[col] / rms * Logistic(head[kCols + col]);
  }
  EXPECT_TRUE(Near(Get(both), Narrowed(expected)));
}

TEST_P(DeviceTest, RopeIsAComplexRotation) {
  const Floats frequencies = {1, 0.25F, 0.015625F};
  const Tensor angles = Zeros(1, 6);
  device().RopeAngles(PutArray(std::vector{1000}), Put(frequencies, 3), 1.5F, angles);
  for (const RopeStyle style : {RopeStyle::kHalves, RopeStyle::kPairs}) {
    Floats x = Random(12);
    const Tensor heads = Put(x, 12).SplitHeads(2);
    device().Rope(angles, style, heads);
    for (int i = 0; i < 6; ++i) {
      float& real = x[i / 3 * 6 + i % 3 * (style == RopeStyle::kPairs ? 2 : 1)];
      float& imaginary = (&real)[style == RopeStyle::kPairs ? 1 : 3];
      const auto turned = std::complex(real, imaginary) * std::polar(1.5F, 1000 * frequencies[i % 3]);
      real = turned.real();
      imaginary = turned.imag();
    }
    EXPECT_TRUE(Near(Get(heads), x));
  }
}

// A router's inputs for one token, and the experts and weights that it must give.
struct RouteCase {
  RouterConfig config;
  Floats logits;
  Floats bias;
  std::vector<int> experts;
  Floats weights;
};

TEST_P(DeviceTest, RouteScalesEachExpertsWeightAfterRenormalising) {
  const Routing routing{PutArray(std::vector<int>(2)), Zeros(1, 2)};
  device().Route(Put({0, std::log(3.0F), -1}, 3), {.experts = 3, .top_k = 2, .renormalize = true},
                 {.scales = Put({8, 2, 100}, 3)}, routing);
  EXPECT_EQ(GetArray(routing.experts), (std::vector{1, 0}));
  EXPECT_TRUE(Near(Get(routing.weights), {1.5F, 2}));
}

TEST_P(DeviceTest, RouteFollowsTheRules) {
  const auto logs = [](Floats values) {
    for (float& value : values) value = std::log(value);
    return values;
  };
  const std::vector<RouteCase> cases = {
      // Ties go to the lower index.
      {{.experts = 4, .top_k = 2, .scale = 2}, logs({1, 3, 3, 3}), {0}, {1, 2}, {0.6F, 0.6F}},
      {{.experts = 4, .top_k = 2, .renormalize = true}, logs({1, 2, 6, 1}), {0}, {2, 1}, {0.75F, 0.25F}},
      // Without a bias, a group is ranked by its best expert.
      {{.experts = 4, .top_k = 2, .groups = 2}, logs({3, 2.5F, 0.5F, 4}), {0}, {3, 2}, {0.4F, 0.05F}},
      // With a bias, a group is ranked by its two best. Losing groups stay out even when all biased scores
      // are negative, and the weights are unbiased.
      {{.experts = 4, .top_k = 2, .scoring = Scoring::kSigmoid, .has_bias = true, .groups = 2},
       logs({1, 3, 9, 1}),
       {-2, -2.5F, -2, -4},
       {0, 1},
       {0.5F, 0.75F}},
  };
  for (const RouteCase& test : cases) {
    const Routing routing{PutArray(std::vector<int>(2)), Zeros(1, 2)};
    device().Route(Put(test.logits, 4), test.config, {Put(test.bias, Count(test.bias))}, routing);
    EXPECT_EQ(GetArray(routing.experts), test.experts);
    EXPECT_TRUE(Near(Get(routing.weights), test.weights));
  }
}

TEST_P(DeviceTest, RouteChoosesValidExpertsFromNan) {
  const Routing routing{PutArray(std::vector<int>(2)), Zeros(1, 2)};
  device().Route(Put(Floats(4, std::nanf("")), 4), {.experts = 4, .top_k = 2, .groups = 2}, {}, routing);
  EXPECT_EQ(GetArray(routing.experts), (std::vector{0, 1}));
}

TEST_P(DeviceTest, ForcedRoutingIsEvenAndRepeatsNoExpert) {
  constexpr int kExperts = 7;
  constexpr int kTopK = 3;
  constexpr int kTokens = 100 * kExperts;
  for (const ForcedRouting kind : {ForcedRouting::kBalanced, ForcedRouting::kRandom}) {
    const Routing routing{PutArray(std::vector<int>(kTokens * kTopK)), Zeros(kTokens, kTopK),
                          /*first_token=*/5};
    const DeviceInts counts = PutArray(std::vector(kExperts, 1));
    device().ForceRouting(kind, kExperts, routing);
    device().CountTokens(routing, counts);
    for (const int count : GetArray(counts)) EXPECT_NEAR(count, 301, kind == ForcedRouting::kRandom ? 45 : 0);
    const std::vector<int> experts = GetArray(routing.experts);
    for (auto token = experts.begin(); token != experts.end(); token += kTopK) {
      EXPECT_EQ(std::set(token, token + kTopK).size(), 3U);
    }
  }
}

TEST_P(DeviceTest, GroupByExpertPutsOffShardsThatOnlyThisRankWants) {
  const auto message = [&](const std::vector<Assignment>& asked) {
    return DispatchMessage{PutArray(std::vector{0, 2, 2}), PutArray(asked), Zeros(2, 1)};
  };
  const auto groups = [&] {
    return RowGroups{PutArray(std::vector<int>(3)), PutArray(std::vector<RowRef>(4)),
                     PutArray(std::vector<int>(4))};
  };
  const ExpertGroups out{groups(), groups(), PutArray(std::vector<int>(2))};
  const std::vector messages = {message({{0, 0}, {1, 1}}), message({{0, 1}, {1, 1}})};
  device().GroupByExpert(messages, PutArray(std::vector{0, 1}),
                         {.report = PutArray(std::vector<ExchangeReport>(1))}, out);
  EXPECT_EQ(GetArray(out.local.offsets), (std::vector{0, 1, 1}));
  EXPECT_EQ(GetArray(out.awaited.offsets), (std::vector{0, 0, 3}));
  const std::vector<int> targets = GetArray(out.awaited.targets.First(3));
  EXPECT_EQ(std::set(targets.begin(), targets.end()), (std::set{1, 2, 3}));
  EXPECT_EQ(GetArray(out.counts), (std::vector{2, 2}));
}

TEST_P(DeviceTest, GroupByExpertRefusesIndicesOutOfRange) {
  const auto bad_rank = [&](const std::vector<int>& offsets, Assignment assignment) {
    const DispatchMessage message{PutArray(offsets), PutArray(std::vector{assignment}), Zeros(2, 1)};
    const auto groups = [&] {
      return RowGroups{PutArray(std::vector<int>(2)), PutArray(std::vector<RowRef>(1)),
                       PutArray(std::vector<int>(1))};
    };
    const ExpertGroups out{groups(), groups(), PutArray(std::vector<int>(1))};
    const ExchangeContext exchange{.report = PutArray(std::vector<ExchangeReport>(1))};
    device().GroupByExpert({&message, 1}, PutArray(std::vector{-1, 0}), exchange, out);
    const int rank = GetArray(exchange.report)[0].bad_rank;
    EXPECT_EQ(GetArray(out.local.offsets)[1], rank < 0 ? 1 : 0);
    return rank;
  };
  EXPECT_EQ(bad_rank({0, 1}, {.token = 1, .shard = 1}), -1);
  EXPECT_EQ(bad_rank({0, 1}, {.token = 2, .shard = 1}), 0);
  EXPECT_EQ(bad_rank({0, 1}, {.token = 1, .shard = 0}), 0);
  EXPECT_EQ(bad_rank({0, 1}, {.token = 1, .shard = 2}), 0);
  EXPECT_EQ(bad_rank({0, 2}, {.token = 1, .shard = 1}), 0);
  EXPECT_EQ(bad_rank({-1, 0}, {.token = 1, .shard = 1}), 0);
}

}  // namespace
}  // namespace moiety::test
