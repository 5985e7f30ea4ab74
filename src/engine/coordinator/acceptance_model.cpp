#include "engine/coordinator/acceptance_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/arithmetic.h"

namespace moiety {
namespace {

// The weights from which learning starts. Those for matches are rounded from a fit to Granite 3.1's edits,
// tool calls, extractions and prose, on other prompts than the benchmark's. A head's token starts with the
// head's own probability as its chance, and a caller's with 90%.
constexpr auto kUsualWeights = std::to_array<std::pair<Evidence::Feature, float>>({
    {Evidence::kMatched, -1.7F},
    {Evidence::kLogLength, 0.3F},
    {Evidence::kInverseLength, -2.0F},
    {Evidence::kIsLongest, 0.5F},
    {Evidence::kResumesCopy, 1.2F},
    {Evidence::kLogFrequency, 0.45F},
    {Evidence::kPromptShare, 1.7F},
    {Evidence::kPromptLogCount, -0.2F},
    {Evidence::kInReply, -0.5F},
    {Evidence::kReplyShare, 1.4F},
    {Evidence::kReplyLogCount, 0.6F},
    {Evidence::kInEarlierReply, -1.2F},
    {Evidence::kEarlierShare, 2.0F},
    {Evidence::kEarlierLogCount, 0.45F},
    {Evidence::kMtpLogOdds, 1.0F},
    {Evidence::kFromCaller, 2.2F / Evidence::kSoleFeature},
});

// The steps of gradient descent. What a request has learnt fades over about a hundred tokens, since its text
// may change from prose to a quotation and back.
constexpr float kEngineRate = 0.002F;
constexpr float kRequestRate = 0.02F;
constexpr float kRequestFading = 0.99F;

constexpr double kLargestLogit = 30;

}  // namespace

AcceptanceModel::AcceptanceModel() {
  for (const auto& [feature, weight] : kUsualWeights) weights_[feature] = weight;
}

std::vector<double> AcceptanceModel::Chances(std::span<const Candidate> candidates,
                                             const Weights& own) const {
  std::vector<double> chances;
  double total = 1;
  for (const Candidate& candidate : candidates) {
    double logit = 0;
    for (int i = 0; i < Evidence::kFeatures; ++i)
      logit += (weights_[i] + own[i]) * candidate.evidence.values[i];
    total += chances.emplace_back(std::exp(std::min(logit, kLargestLogit)));
  }
  for (double& chance : chances) chance /= total;
  return chances;
}

void AcceptanceModel::Learn(std::span<const Candidate> candidates, TokenId drawn, Weights& own) {
  const std::vector<double> chances = Chances(candidates, own);
  for (float& weight : own) weight *= kRequestFading;
  for (int c = 0; c < Count(candidates); ++c) {
    const auto error = static_cast<float>((candidates[c].token == drawn ? 1 : 0) - chances[c]);
    for (int i = 0; i < Evidence::kFeatures; ++i) {
      weights_[i] += kEngineRate * error * candidates[c].evidence.values[i];
      own[i] += kRequestRate * error * candidates[c].evidence.values[i];
    }
  }
}

}  // namespace moiety
