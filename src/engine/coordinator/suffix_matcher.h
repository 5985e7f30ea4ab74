#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/coordinator/acceptance_model.h"
#include "engine/coordinator/suffix_index.h"

namespace moiety {

// The source of a request's candidates by suffix matching: the tokens that have followed its last ones
// before.
class SuffixMatcher {
 public:
  // `earlier_replies` may be null.
  SuffixMatcher(int capacity, int prompt_len, const SuffixIndex* earlier_replies)
      : text_(capacity), prompt_len_(prompt_len), earlier_replies_(earlier_replies) {}

  // Indexes those of the request's tokens that are new.
  void Update(std::span<const TokenId> tokens);
  // Returns the candidates for the token after `context`. `copied_to` is the last Candidate::copies_to in it.
  std::vector<Candidate> Candidates(std::span<const TokenId> context,
                                    std::optional<std::int64_t> copied_to) const;

 private:
  SuffixIndex text_;
  int prompt_len_;
  const SuffixIndex* earlier_replies_;
  std::unordered_map<TokenId, int> frequencies_;
};

}  // namespace moiety
