#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/coordinator/sequence.h"
#include "engine/coordinator/suffix_matcher.h"
#include "engine/draft_method.h"

namespace moiety {

// A token of a proposal.
struct Guess {
  TokenId token = 0;
  double chance = 0;                  // That it is drawn, if all before it are.
  std::vector<Candidate> candidates;  // Those that it was chosen from. Empty if a mask allows no other token.
};

// The proposer of every sequence's next tokens, and the judge of how likely they are.
//
// A proposal is compared with the tokens that come whether or not it was checked as a draft. So acceptance is
// learnt at no cost while nothing is drafted.
class Drafter {
 public:
  Drafter(DraftMethod method, int max_draft, int max_model_len);

  // Learns from a sequence's last `added` tokens, and proposes what follows them.
  void Advance(const Sequence& sequence, int added, std::span<const Logprob> mtp_draft);
  // Makes the caller's draft the start of the proposal. The sequence's masks must be those for that draft.
  void Adopt(const Sequence& sequence, std::span<const TokenId> draft);
  // Drops a sequence's proposal, and remembers its reply.
  void Forget(const Sequence& sequence);

  std::span<const Guess> Proposal(const Sequence& sequence) const;

 private:
  // What is known of one sequence.
  struct History {
    std::vector<Guess> proposal;
    AcceptanceModel::Weights own_weights{};
    std::shared_ptr<SuffixIndex> replies;  // Of the sequence's scope. Null unless the method is kSuffix.
    std::optional<SuffixMatcher> matcher;
    std::optional<std::int64_t> copied_to;  // As Candidate::copies_to, for the latest token that had it.
  };

  // Returns the index of a scope's replies, and marks it as used.
  std::shared_ptr<SuffixIndex> RepliesOf(const CacheScope& scope);
  // Returns whether the proposal foresaw all of the tokens.
  bool Learn(std::span<const TokenId> drawn, History& history);
  void ProposeMatches(const Sequence& sequence, History& history);
  Guess Likeliest(std::vector<Candidate> candidates, const History& history) const;

  DraftMethod method_;
  int max_draft_;
  int max_model_len_;
  AcceptanceModel model_;
  std::map<RequestId, History> histories_;
  std::list<std::pair<CacheScope, std::shared_ptr<SuffixIndex>>> replies_;  // The latest to be used first.
};

}  // namespace moiety
