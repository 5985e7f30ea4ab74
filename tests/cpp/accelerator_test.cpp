// Tests of what a GPU does beyond the operations that every device has.

#include <cmath>
#include <numeric>

#include "device_test.h"
#include "engine/worker/sampler.h"
#include "ops/accelerator.h"

namespace moiety::test {
namespace {

class AcceleratorTest : public DeviceTest {
 protected:
  Accelerator& gpu() { return *device().accelerator(); }
};

TEST_P(AcceleratorTest, SamplesTheTokensThatTheHostDoes) {
  constexpr int kVocabulary = 3000;
  std::vector<SampleRequest> sample_requests;
  for (const SamplingParams& params : {SamplingParams{},
                                       {.temperature = 0},
                                       {.temperature = 1e-38F},
                                       {.top_k = 7},
                                       {.temperature = 2, .top_p = 0.6F},
                                       {.top_p = 1e-30F},
                                       {.top_k = 50, .top_p = 0.9F, .min_p = 0.3F},
                                       {.top_k = 9999}}) {
    for (int position = 0; position < 4; ++position) sample_requests.push_back({params, position});
  }
  // The logits are rounded to quarters, so that many are tied.
  Floats logits = Random(Count(sample_requests) * kVocabulary, 3);
  for (float& logit : logits) logit = std::round(logit * 4) / 4;
  logits[5] = std::nanf("");
  logits[kVocabulary + 5] = -INFINITY;

  std::vector<SamplerArgs> on_gpu;
  std::vector<TokenId> expected;
  for (const SampleRequest& request : sample_requests) {
    Floats row = Slice(logits, Count(expected) * kVocabulary, kVocabulary);
    expected.push_back(Sampler().Sample(row, request).token.value_or(-1));
    on_gpu.push_back(SamplerArgsOf(request));
  }
  std::vector<TokenId> tokens(sample_requests.size());
  gpu().SampleTokens(Put(logits, kVocabulary), on_gpu, tokens.data());
  EXPECT_EQ(tokens, expected);
}

TEST_P(AcceleratorTest, ImportedMemoryOutlivesItsOwner) {
  const Floats values = Random(100);
  ExportedMemory exported = gpu().Export(sizeof(float) * values.size());
  device().Upload(values.data(), Tensor(exported.memory.bytes.address(), DType::kF32, 1, 100));
  const DeviceMemory imported = gpu().Import(exported.handle, exported.memory.bytes.size());
  exported = {};
  EXPECT_EQ(Get(Tensor(imported.bytes.address(), DType::kF32, 1, 100)), values);
}

INSTANTIATE_TEST_SUITE_P(All, AcceleratorTest, testing::Values(Backend{std::nullopt, Precision::kAuto}),
                         [](const auto&) { return "cuda_auto"; });

}  // namespace
}  // namespace moiety::test
