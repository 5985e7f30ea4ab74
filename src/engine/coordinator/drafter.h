#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "engine/coordinator/proposal.h"
#include "engine/coordinator/sequence.h"
#include "engine/coordinator/suffix_index.h"
#include "engine/draft_method.h"

namespace moiety {

// The proposer of every sequence's next tokens, and the judge of how likely they are.
//
// A proposal is compared with the tokens that come whether or not it was checked as a draft. So acceptance is
// known at no cost while nothing is drafted, for each request and for the engine as a whole.
class Drafter {
 public:
  Drafter(DraftMethod method, int max_draft, int max_model_len);

  // Learns from a sequence's last `added` tokens, and proposes what follows them.
  void Advance(const Sequence& sequence, int added, std::span<const Logprob> mtp_draft);
  // Makes the caller's draft the proposal. The sequence's masks must be those for that draft.
  void Adopt(const Sequence& sequence, std::span<const TokenId> draft);
  // Drops a sequence's proposal, and remembers its reply.
  void Forget(const Sequence& sequence);

  std::span<const TokenId> Proposed(const Sequence& sequence) const;
  // Returns for each of the first `count` proposed tokens the chance that it and all before it are accepted.
  std::vector<double> Chances(const Sequence& sequence, int count) const;

 private:
  // What is known of one sequence.
  struct History {
    Proposal proposal;
    MissRates miss_rates;
    std::optional<SuffixIndex> text;
    // The position in `text` up to which the sequence last copied a passage.
    std::optional<std::int64_t> copied_to;
  };

  Proposal ProposeMatch(std::span<const TokenId> tokens, History& history) const;

  DraftMethod method_;
  int max_draft_;
  int max_model_len_;
  std::map<RequestId, History> histories_;
  MissRates miss_rates_;
  std::optional<SuffixIndex> replies_;
};

}  // namespace moiety
