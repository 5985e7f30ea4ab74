#include "engine/worker/sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "base/arithmetic.h"
#include "base/random.h"

namespace moiety {
namespace {

// Returns a draw's random number, in [0, 1). It is stateless, so a replayed position gets the same one.
double Uniform(const SampleRequest& request, int draw) {
  const std::uint64_t stream = Mix(Mix(request.params.seed.value_or(0)) + request.params.sample_index);
  return static_cast<double>(Mix(stream + request.position + draw) >> 11) * 0x1p-53;
}

template <class T>
std::span<T> BlockOf(std::span<T> values, int block) {
  const int first = block * cpu::kLogitBlock;
  return values.subspan(first, std::min(cpu::kLogitBlock, Count(values) - first));
}

double Total(std::span<const float> weights) { return std::reduce(weights.begin(), weights.end(), 0.0); }

// Returns the index at which the weights' running sum passes `mass`, and makes `mass` relative to that
// weight's start. Never picks a weight of 0.
int FindMass(std::span<const float> weights, double& mass) {
  int last = 0;
  for (int i = 0; i < Count(weights); ++i) {
    if (weights[i] == 0) continue;
    if (mass < weights[i]) return i;
    mass -= weights[last = i];
  }
  mass += weights[last];
  return last;
}

void Mask(std::span<float> logits, const TokenMask& allowed) {
  for (int first = 0; first < Count(logits); first += 8) {
    const unsigned bits = first / 8 < Count(allowed) ? allowed[first / 8] : 0;
    for (int bit = 0; bit < std::min(8, Count(logits) - first) && bits != 0xff; ++bit) {
      if ((bits >> bit & 1) == 0) logits[first + bit] = -std::numeric_limits<float>::infinity();
    }
  }
}

}  // namespace

bool ChangesLogits(const SampleRequest& request) {
  return HasPenalties(request.params) || !request.params.logit_bias.empty() || !request.allowed.empty();
}

SamplerArgs SamplerArgsOf(const SampleRequest& request, int draw) {
  const SamplingParams& params = request.params;
  return {params.temperature, params.top_k, params.top_p, params.min_p, Uniform(request, draw)};
}

bool Sampler::FindMaxima(std::span<const float> logits) {
  maxima_.resize(CeilDiv(Count(logits), cpu::kLogitBlock));
  return kernels_.find_maxima(logits.data(), Count(logits), maxima_.data());
}

Draw Sampler::Sample(std::span<float> logits, const SampleRequest& request, int draw) {
  Draw result;
  if (!FindMaxima(logits)) return result;
  if (request.params.logprobs) raw_logits_.assign(logits.begin(), logits.end());
  for (const auto& [token, bias] : request.params.logit_bias) logits[token] += bias;
  if (HasPenalties(request.params)) Penalize(logits, request, draw);
  if (!request.allowed.empty()) Mask(logits, request.allowed.at(draw));
  if (ChangesLogits(request)) FindMaxima(logits);
  const TokenId token = Choose(logits, request, draw);
  result.token = token;
  if (request.params.logprobs) result.logprobs = Score(raw_logits_, token, *request.params.logprobs);
  return result;
}

void Sampler::Penalize(std::span<float> logits, const SampleRequest& request, int draw) {
  history_ = request.history;
  history_.insert(history_.end(), request.draft.begin(), request.draft.begin() + draw);
  // 0 for a token that has not occurred, else 1 + the times that it was generated.
  counts_.resize(logits.size());
  for (int i = 0; i < Count(history_); ++i) {
    if (history_[i] == kNoToken) continue;
    int& count = counts_[history_[i]];
    count = std::max(count, 1) + (i >= request.prompt_len ? 1 : 0);
  }
  const SamplingParams& params = request.params;
  for (const TokenId token : history_) {
    if (token == kNoToken || counts_[token] == 0) continue;
    const int generated = counts_[token] - 1;
    counts_[token] = 0;
    float& logit = logits[token];
    logit = logit > 0 ? logit / params.repetition_penalty : logit * params.repetition_penalty;
    if (generated > 0)
      logit -= params.presence_penalty + params.frequency_penalty * static_cast<float>(generated);
    logit = std::max(logit, std::numeric_limits<float>::lowest());  // Still above what a mask rules out.
  }
}

TokenId Sampler::Choose(std::span<const float> logits, const SampleRequest& request, int draw) {
  const SamplingParams& params = request.params;
  const float largest = std::ranges::max(maxima_);
  const bool greedy = params.temperature == 0 || std::isinf(largest);
  const int top_k = greedy ? 1 : params.top_k;
  if (top_k > 0) {
    FindTop(logits, top_k);
    if (greedy) return candidates_.front().token;
    std::ranges::sort(candidates_, {}, &Candidate::token);
    some_logits_.resize(candidates_.size());
    std::ranges::transform(candidates_, some_logits_.begin(), &Candidate::weight);
  }
  Weigh(top_k > 0 ? some_logits_ : logits, {largest, params.temperature, params.min_p});
  if (params.top_p < 1) KeepNucleus(params.top_p);
  const int picked = Pick(Uniform(request, draw));
  return top_k > 0 ? candidates_[picked].token : picked;
}

void Sampler::FindTop(std::span<const float> logits, int count) {
  count = std::min(count, Count(logits));
  // `count` blocks each have a logit of at least `floor`, so no smaller one can be among the top.
  float floor = -std::numeric_limits<float>::infinity();
  if (count > 0 && count <= Count(maxima_)) {
    some_logits_ = maxima_;
    std::ranges::nth_element(some_logits_, some_logits_.begin() + count - 1, std::greater());
    floor = some_logits_[count - 1];
  }
  candidates_.clear();
  for (int block = 0; block < Count(maxima_) && count > 0; ++block) {
    if (maxima_[block] < floor) continue;
    for (const float& logit : BlockOf(logits, block)) {
      if (logit >= floor) candidates_.push_back({logit, static_cast<TokenId>(&logit - logits.data())});
    }
  }
  std::partial_sort(candidates_.begin(), candidates_.begin() + count, candidates_.end(), Precedes);
  candidates_.resize(count);
}

void Sampler::Weigh(std::span<const float> logits, const cpu::Tempering& tempering) {
  weights_.resize(logits.size());
  sums_.resize(CeilDiv(Count(logits), cpu::kLogitBlock));
  kernels_.weigh(logits.data(), Count(logits), tempering, weights_.data(), sums_.data());
}

// A histogram over the weights' leading bits finds where the nucleus ends, so only that bin is sorted.
void Sampler::KeepNucleus(float top_p) {
  constexpr int kShift = 19;
  const auto bin_of = [](float weight) { return std::bit_cast<std::int32_t>(weight) >> kShift; };
  std::array<double, (std::bit_cast<std::int32_t>(1.0F) >> kShift) + 1> masses{};
  const double total = Total(sums_);
  // Tokens this light cannot together make up the excluded mass.
  const double negligible = std::min(1.0, (1.0 - top_p) * total / Count(weights_));
  for (int block = 0; block < Count(sums_); ++block) {
    if (sums_[block] < negligible) sums_[block] = 0;
    if (sums_[block] == 0) continue;
    for (const float weight : BlockOf<float>(weights_, block)) masses[bin_of(weight)] += weight;
  }
  double missing = top_p * total;
  int last_bin = Count(masses) - 1;
  for (; last_bin > 0 && masses[last_bin] < missing; --last_bin) missing -= masses[last_bin];

  borderline_.clear();
  const auto ceiling = std::bit_cast<float>((last_bin + 1) << kShift);
  for (int block = 0; block < Count(sums_); ++block) {
    if (sums_[block] == 0) continue;
    const std::span weights = BlockOf<float>(weights_, block);
    for (const float& weight : weights) {
      if (bin_of(weight) == last_bin)
        borderline_.push_back({weight, static_cast<TokenId>(&weight - weights_.data())});
    }
    for (float& weight : weights) weight = weight < ceiling ? 0 : weight;
    sums_[block] = static_cast<float>(Total(weights));
  }
  std::ranges::sort(borderline_, Precedes);
  for (const auto& [weight, index] : borderline_) {
    if (missing <= 0) break;
    weights_[index] = weight;
    sums_[index / cpu::kLogitBlock] += weight;
    missing -= weight;
  }
}

int Sampler::Pick(double fraction) const {
  double mass = fraction * Total(sums_);
  const int block = FindMass(sums_, mass);
  return block * cpu::kLogitBlock + FindMass(BlockOf<const float>(weights_, block), mass);
}

std::vector<Logprob> Sampler::Score(std::span<const float> logits, TokenId token, int most_likely) {
  if (!FindMaxima(logits)) return {};
  const float largest = std::ranges::max(maxima_);
  Weigh(logits, {largest});
  const double total = Total(sums_);
  int rank = 1;
  for (TokenId other = 0; other < token; ++other) rank += logits[other] >= logits[token] ? 1 : 0;
  for (TokenId other = token; other < Count(logits); ++other) rank += logits[other] > logits[token] ? 1 : 0;
  const auto logprob = [&](TokenId of) { return static_cast<float>(logits[of] - largest - std::log(total)); };

  std::vector<Logprob> logprobs = {{token, logprob(token), rank}};
  FindTop(logits, most_likely);
  for (int i = 0; i < Count(candidates_); ++i) {
    const TokenId other = candidates_[i].token;
    if (other != token) logprobs.push_back({other, logprob(other), i + 1});
  }
  return logprobs;
}

}  // namespace moiety
