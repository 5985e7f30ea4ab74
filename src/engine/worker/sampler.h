#pragma once

#include <span>
#include <vector>

#include "engine/step.h"
#include "ops/cpu/kernels.h"
#include "ops/sampling.h"

namespace moiety {

// Returns whether a request has a logit bias, a penalty or a grammar mask.
bool ChangesLogits(const SampleRequest& request);
// Returns a draw's temperature, filters and random number, for sampling on a GPU. They describe the whole
// request only if ChangesLogits is false.
SamplerArgs SamplerArgsOf(const SampleRequest& request, int draw = 0);

// The token sampler on the host. A result is a function of the logits and the SampleRequest alone. One object
// serves one thread.
class Sampler {
 public:
  // Samples the token after the first `draw` tokens of the request's draft. Overwrites the logits.
  Draw Sample(std::span<float> logits, const SampleRequest& request, int draw = 0);
  // Returns the log-probability of `token`, then those of the most likely others. The list is empty if a
  // logit is not finite.
  std::vector<Logprob> Score(std::span<const float> logits, TokenId token, int most_likely);

 private:
  struct Candidate {
    float weight;
    TokenId token;
  };

  static bool Precedes(const Candidate& a, const Candidate& b) {
    return a.weight != b.weight ? a.weight > b.weight : a.token < b.token;
  }

  // Fills `maxima_`. Returns whether all logits are finite.
  bool FindMaxima(std::span<const float> logits);
  void Penalize(std::span<float> logits, const SampleRequest& request, int draw);
  TokenId Choose(std::span<const float> logits, const SampleRequest& request, int draw);
  // Fills `candidates_`, the likeliest first, from the logits that FindMaxima saw last.
  void FindTop(std::span<const float> logits, int count);
  // The softmax numerators, the top-p filter and the final choice. All three work on `weights_` and `sums_`.
  void Weigh(std::span<const float> logits, const cpu::Tempering& tempering);
  void KeepNucleus(float top_p);
  int Pick(double fraction) const;

  cpu::LogitKernels kernels_ = cpu::GetLogitKernels(cpu::ChooseIsa());
  std::vector<float> maxima_;  // By block.
  std::vector<float> weights_;
  std::vector<float> sums_;  // By block.
  std::vector<Candidate> candidates_;
  std::vector<Candidate> borderline_;
  std::vector<float> some_logits_;
  std::vector<float> raw_logits_;
  std::vector<TokenId> history_;
  std::vector<int> counts_;
};

}  // namespace moiety
