#pragma once

#include <span>
#include <vector>

#include "engine/step.h"

namespace moiety {

// Draws tokens. The result is a function of the logits and the Draw alone. One object serves one thread.
class Sampler {
 public:
  // Overwrites the logits.
  ChunkResult Sample(std::span<float> logits, const Draw& draw);

 private:
  struct Candidate {
    float weight;
    TokenId token;
  };

  static bool Precedes(const Candidate& a, const Candidate& b) {
    return a.weight != b.weight ? a.weight > b.weight : a.token < b.token;
  }

  void Penalize(std::span<float> logits, const Draw& draw);
  TokenId Choose(std::span<const float> logits, const Draw& draw);
  void KeepTop(int count);
  void KeepNucleus(float top_p);
  double TotalWeight() const;
  std::vector<Logprob> Logprobs(TokenId drawn, int most_likely);

  std::vector<Candidate> candidates_;
  std::vector<float> raw_logits_;
  std::vector<int> counts_;
};

}  // namespace moiety
