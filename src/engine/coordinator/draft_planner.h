#pragma once

#include <span>
#include <vector>

#include "engine/coordinator/draft_policy.h"
#include "engine/coordinator/drafter.h"
#include "engine/coordinator/scheduler.h"
#include "engine/coordinator/stop_rules.h"

namespace moiety {

// The part of a step's planning that adds drafts: the Drafter's proposals, cut to the DraftPolicy's lengths.
class DraftPlanner {
 public:
  DraftPlanner(DraftMethod method, int max_draft, bool adapts, StopRules stops);

  Drafter& drafter() { return drafter_; }

  // Adds drafts to the step that the scheduler has just returned. Returns the passes that an MTP head must
  // make.
  int AddDrafts(std::span<std::vector<ScheduledChunk>> work, Scheduler& scheduler) const;
  void RecordTime(std::span<const std::vector<ScheduledChunk>> work, std::int64_t step_us);
  // Returns the proposed tokens for which it is worth asking the caller for masks, after a chunk has
  // committed.
  std::vector<TokenId> Suggestion(const ScheduledChunk& chunk) const;

 private:
  // Returns DraftPolicy::Offer::chances for the proposed tokens that are of use, of which there are at most
  // `most`.
  std::vector<double> Chances(const Sequence& sequence, int most) const;
  std::vector<TokenId> FirstProposed(const Sequence& sequence, int count) const;
  // Returns how many tokens the MTP head is to propose, after a draft of this length.
  int MtpDrafts(const Sequence& sequence, int length) const;

  DraftMethod method_;
  int max_draft_;
  bool adapts_;
  StopRules stops_;
  Drafter drafter_;
  DraftPolicy policy_;
};

}  // namespace moiety
