#include "engine/worker/sampler.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/random.h"

namespace moiety {
namespace {

// In [0, 1). It has no state, so a replayed position draws the same number.
double Uniform(const Draw& draw) {
  const std::uint64_t stream = Mix(Mix(draw.params.seed.value_or(0)) + draw.params.sample_index);
  return static_cast<double>(Mix(stream + draw.position) >> 11) * 0x1p-53;
}

}  // namespace

ChunkResult Sampler::Sample(std::span<float> logits, const Draw& draw) {
  ChunkResult result;
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) return result;
  if (draw.params.logprobs) raw_logits_.assign(logits.begin(), logits.end());
  for (const auto& [token, bias] : draw.params.logit_bias) logits[token] += bias;
  if (HasPenalties(draw.params)) Penalize(logits, draw);
  const TokenId token = Choose(logits, draw);
  result.token = token;
  if (draw.params.logprobs) result.logprobs = Logprobs(token, *draw.params.logprobs);
  return result;
}

void Sampler::Penalize(std::span<float> logits, const Draw& draw) {
  // 0 for a token that has not occurred, else 1 + the times that it was generated.
  counts_.resize(logits.size());
  for (int i = 0; i < Count(draw.history); ++i) {
    if (draw.history[i] == kNoToken) continue;
    int& count = counts_[draw.history[i]];
    count = std::max(count, 1) + (i >= draw.prompt_len ? 1 : 0);
  }
  const SamplingParams& params = draw.params;
  for (const TokenId token : draw.history) {
    if (token == kNoToken || counts_[token] == 0) continue;
    const int generated = counts_[token] - 1;
    counts_[token] = 0;
    float& logit = logits[token];
    logit = logit > 0 ? logit / params.repetition_penalty : logit * params.repetition_penalty;
    if (generated > 0)
      logit -= params.presence_penalty + params.frequency_penalty * static_cast<float>(generated);
  }
}

TokenId Sampler::Choose(std::span<const float> logits, const Draw& draw) {
  const SamplingParams& params = draw.params;
  const auto best = static_cast<TokenId>(std::ranges::max_element(logits) - logits.begin());
  if (params.temperature == 0 || std::isinf(logits[best])) return best;

  // Candidates start with their logits as weights, so that top-k is exact and spares most exponentials.
  candidates_.clear();
  for (TokenId token = 0; token < Count(logits); ++token) candidates_.push_back({logits[token], token});
  if (params.top_k > 0) KeepTop(params.top_k);
  for (Candidate& candidate : candidates_) {
    candidate.weight = std::exp((candidate.weight - logits[best]) / params.temperature);
  }
  std::erase_if(candidates_, [&](const Candidate& c) { return c.weight == 0 || c.weight < params.min_p; });
  if (params.top_p < 1) KeepNucleus(params.top_p);

  double left = Uniform(draw) * TotalWeight();
  for (const Candidate& candidate : candidates_) {
    left -= candidate.weight;
    if (left < 0) return candidate.token;
  }
  return candidates_.back().token;
}

void Sampler::KeepTop(int count) {
  count = std::min(count, Count(candidates_));
  std::partial_sort(candidates_.begin(), candidates_.begin() + count, candidates_.end(), Precedes);
  candidates_.resize(count);
}

void Sampler::KeepNucleus(float top_p) {
  const double total = TotalWeight();
  // Tokens this light cannot together make up the excluded mass, so they need no sorting.
  const double negligible = (1.0 - top_p) * total / Count(candidates_);
  std::erase_if(candidates_, [&](const Candidate& c) { return c.weight < negligible && c.weight < 1; });
  std::ranges::sort(candidates_, Precedes);
  int kept = 0;
  for (double mass = 0; kept < Count(candidates_) && mass < top_p * total; ++kept)
    mass += candidates_[kept].weight;
  candidates_.resize(kept);
}

double Sampler::TotalWeight() const {
  double total = 0;
  for (const Candidate& candidate : candidates_) total += candidate.weight;
  return total;
}

std::vector<Logprob> Sampler::Logprobs(TokenId drawn, int most_likely) {
  const float largest = std::ranges::max(raw_logits_);
  double total = 0;
  int drawn_rank = 1;
  candidates_.clear();
  for (TokenId token = 0; token < Count(raw_logits_); ++token) {
    total += std::exp(raw_logits_[token] - largest);
    candidates_.push_back({raw_logits_[token], token});
    if (Precedes(candidates_.back(), {raw_logits_[drawn], drawn})) ++drawn_rank;
  }
  const auto logprob = [&](TokenId token) {
    return static_cast<float>(raw_logits_[token] - largest - std::log(total));
  };

  std::vector<Logprob> logprobs = {{drawn, logprob(drawn), drawn_rank}};
  KeepTop(most_likely);
  for (int i = 0; i < Count(candidates_); ++i) {
    const TokenId token = candidates_[i].token;
    if (token != drawn) logprobs.push_back({token, logprob(token), i + 1});
  }
  return logprobs;
}

}  // namespace moiety
