#include "engine/coordinator/draft_planner.h"

#include <algorithm>
#include <utility>

namespace moiety {
namespace {

// A caller is asked for the mask of a proposed token only if it has this chance of being accepted.
constexpr double kChanceWorthAMask = 0.2;
constexpr int kFewMasks = 4;

}  // namespace

DraftPlanner::DraftPlanner(DraftMethod method, int max_draft, bool adapts, StopRules stops)
    : method_(method),
      max_draft_(max_draft),
      adapts_(adapts),
      stops_(std::move(stops)),
      drafter_(method, max_draft, stops_.max_model_len) {}

int DraftPlanner::AddDrafts(std::span<std::vector<ScheduledChunk>> work, Scheduler& scheduler) const {
  if (max_draft_ == 0) return 0;
  std::vector<ScheduledChunk*> chunks;
  std::vector<DraftPolicy::Offer> offers;
  int positions = 0;
  for (int replica = 0; replica < Count(work); ++replica) {
    for (ScheduledChunk& chunk : work[replica]) {
      positions += chunk.positions.count;
      if (!chunk.samples()) continue;
      const Sequence& sequence = *chunk.sequence;
      const int masked = sequence.masks ? Count(*sequence.masks) - 1 : max_draft_;
      chunks.push_back(&chunk);
      offers.push_back(
          {replica, Chances(sequence, std::min(masked, sequence.cache.LongestDraft(chunk.positions.end())))});
    }
  }
  const std::vector<int> lengths = adapts_ ? policy_.ChooseLengths(offers, positions, scheduler.SpareTokens())
                                           : DraftPolicy::FullLengths(offers, scheduler.SpareTokens());
  // The head runs on every step's positions, since its cache needs them.
  int mtp_passes = method_ == DraftMethod::kMtp ? 1 : 0;
  for (int i = 0; i < Count(chunks); ++i) {
    ScheduledChunk& chunk = *chunks[i];
    const int mtp_drafts = MtpDrafts(*chunk.sequence, lengths[i]);
    if (!scheduler.AddDraft(chunk, FirstProposed(*chunk.sequence, lengths[i]), mtp_drafts))
      scheduler.AddDraft(chunk, {}, std::min(mtp_drafts, 1));
    mtp_passes = std::max(mtp_passes, chunk.mtp_drafts);
  }
  return mtp_passes;
}

// Each of the head's tokens costs a pass, so it proposes only one more than is worth checking now.
int DraftPlanner::MtpDrafts(const Sequence& sequence, int length) const {
  if (method_ != DraftMethod::kMtp) return 0;
  return std::min({max_draft_, adapts_ ? length + 1 : max_draft_,
                   stops_.TokensLeft(sequence, sequence.params.value()) - length});
}

void DraftPlanner::RecordTime(std::span<const std::vector<ScheduledChunk>> work, std::int64_t step_us) {
  int positions = 0;
  int draft_tokens = 0;
  for (const std::vector<ScheduledChunk>& replica : work) {
    for (const ScheduledChunk& chunk : replica) {
      positions += chunk.positions.count;
      draft_tokens += Count(chunk.draft);
    }
  }
  policy_.Record(positions, draft_tokens, step_us);
}

// Masks cost the caller time, so their number can grow only by steps from what was last worth checking.
std::vector<TokenId> DraftPlanner::Suggestion(const ScheduledChunk& chunk) const {
  const int most = adapts_ ? std::min(max_draft_, 2 * Count(chunk.draft) + kFewMasks) : max_draft_;
  const auto is_worth_it = [&](double chance) { return !adapts_ || chance >= kChanceWorthAMask; };
  return FirstProposed(*chunk.sequence,
                       static_cast<int>(std::ranges::count_if(Chances(*chunk.sequence, most), is_worth_it)));
}

// A draft stops before the token that would end the sequence, since the draw after the draft gives that one.
std::vector<double> DraftPlanner::Chances(const Sequence& sequence, int most) const {
  const SamplingParams& params = sequence.params.value();
  most = sequence.refuses_drafts ? 0 : std::min(most, stops_.TokensLeft(sequence, params) - 1);
  std::vector<double> chances;
  for (const Guess& guess : drafter_.Proposal(sequence)) {
    if (Count(chances) == most || (adapts_ && stops_.IsStopToken(params, guess.token))) break;
    chances.push_back(guess.chance * (chances.empty() ? 1 : chances.back()));
  }
  return chances;
}

std::vector<TokenId> DraftPlanner::FirstProposed(const Sequence& sequence, int count) const {
  std::vector<TokenId> tokens(count);
  std::ranges::transform(drafter_.Proposal(sequence).first(count), tokens.begin(), &Guess::token);
  return tokens;
}

}  // namespace moiety
