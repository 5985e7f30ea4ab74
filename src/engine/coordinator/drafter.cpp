#include "engine/coordinator/drafter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>

#include "model/batch.h"

namespace moiety {
namespace {

using Source = Evidence::Source;

// The latest tokens that are searched: of a request, and of all earlier replies. A token takes 19 bytes.
constexpr int kRequestTokens = 1 << 18;
constexpr int kReplyTokens = 1 << 19;

// The misses over which rates are counted. A request's text changes its kind sooner than an engine's traffic.
constexpr double kRequestMemory = 12;
constexpr double kEngineMemory = 100;

// A match of this length is taken to be a copy. After an edit, a copy mostly goes on within a few tokens of
// where it stopped, so a match there counts for as much as a somewhat longer one elsewhere.
constexpr int kCopyLength = 8;
constexpr int kResumeWithin = 24;
constexpr int kResumeBonus = 4;

bool AllowsOneToken(const TokenMask& mask) {
  return std::transform_reduce(mask.begin(), mask.end(), 0, std::plus(), std::popcount<std::uint8_t>) == 1;
}

}  // namespace

Drafter::Drafter(DraftMethod method, int max_draft, int max_model_len)
    : method_(method), max_draft_(max_draft), max_model_len_(max_model_len), miss_rates_(kEngineMemory) {
  if (method == DraftMethod::kSuffix && max_draft > 0) replies_.emplace(kReplyTokens);
}

void Drafter::Advance(const Sequence& sequence, int added, std::span<const Logprob> mtp_draft) {
  if (max_draft_ == 0) return;
  History& history =
      histories_.try_emplace(sequence.id, History{.miss_rates = MissRates(kRequestMemory)}).first->second;
  const std::span tokens(sequence.tokens);
  const Proposal last = std::exchange(history.proposal, {});
  int hits = 0;
  for (bool missed = false; !missed && hits < std::min(added, Count(last.tokens)); hits += missed ? 0 : 1) {
    missed = last.tokens[hits] != tokens.last(added)[hits];
    history.miss_rates.Record(last.evidence[hits], missed);
    miss_rates_.Record(last.evidence[hits], missed);
  }

  if (method_ == DraftMethod::kMtp) {
    for (const Logprob& token : mtp_draft)
      history.proposal.Add(token.token, Evidence::OfMtpHead(std::exp(token.logprob)));
    return;
  }
  SuffixIndex& text =
      history.text ? *history.text : history.text.emplace(std::min(max_model_len_, kRequestTokens));
  text.Append(tokens.subspan(text.size()));
  // The place is known only up to the last token that matched, which is where an edit begins.
  for (int end = Count(tokens) - added + 1; history.copied_to && end <= Count(tokens); ++end) {
    if (text.FindAt(tokens.first(end), *history.copied_to + 1, 1).length < kCopyLength) break;
    ++*history.copied_to;
  }
  history.proposal = ProposeMatch(tokens, history);
}

Proposal Drafter::ProposeMatch(std::span<const TokenId> tokens, History& history) const {
  const SuffixIndex& own = history.text.value();
  SuffixIndex::Match match = own.Find(tokens);
  Source source = match.is_contested ? Source::kContestedMatch : Source::kMatch;
  int worth = match.length;
  if (history.copied_to) {
    const SuffixIndex::Match near = own.FindAt(tokens, *history.copied_to, kResumeWithin);
    if (near.length > 0 && near.length + kResumeBonus >= worth) {
      match = near;
      source = Source::kCopy;
      worth = near.length + kResumeBonus;
    }
  }
  if (match.length >= kCopyLength) history.copied_to = match.next;

  const SuffixIndex* text = &own;
  if (const SuffixIndex::Match earlier = replies_ ? replies_->Find(tokens) : SuffixIndex::Match();
      earlier.length > worth) {
    text = &*replies_;
    match = earlier;
    source = match.is_contested ? Source::kContestedMatch : Source::kEarlierReply;
  }
  Proposal proposal;
  if (match.length == 0) return proposal;
  // One token more than a draft can have, so that the token after an accepted draft is judged too.
  for (const TokenId token : text->Continuation(match.next, max_draft_ + 1))
    proposal.Add(token, Evidence::OfMatch(source, match.length + Count(proposal.tokens)));
  return proposal;
}

// What the caller has left out of the engine's proposal stays, though it cannot be checked, to be learnt
// from.
void Drafter::Adopt(const Sequence& sequence, std::span<const TokenId> draft) {
  const auto found = histories_.find(sequence.id);
  if (found == histories_.end()) return;
  Proposal& proposal = found->second.proposal;
  const auto common = std::ranges::mismatch(draft, proposal.tokens).in1 - draft.begin();
  if (common < std::ssize(draft)) {
    proposal.tokens.assign(draft.begin(), draft.end());
    proposal.evidence.resize(common);
    proposal.evidence.resize(draft.size(), {Source::kCaller});
  }
  for (int i = 0; i < Count(draft); ++i) {
    if (AllowsOneToken(sequence.masks.value()[i])) proposal.evidence[i] = {Source::kMask};
  }
}

void Drafter::Forget(const Sequence& sequence) {
  if (histories_.erase(sequence.id) == 0 || !replies_) return;
  replies_->Append(std::span(sequence.tokens).subspan(sequence.prompt_len));
  replies_->Append(std::array{kNoToken});
}

std::span<const TokenId> Drafter::Proposed(const Sequence& sequence) const {
  const auto found = histories_.find(sequence.id);
  return found == histories_.end() ? std::span<const TokenId>() : found->second.proposal.tokens;
}

std::vector<double> Drafter::Chances(const Sequence& sequence, int count) const {
  std::vector<double> chances;
  if (count == 0) return chances;
  const History& history = histories_.at(sequence.id);
  double chance = 1;
  for (const Evidence evidence : std::span(history.proposal.evidence).first(count)) {
    chance *=
        1 - history.miss_rates.Estimate(evidence, miss_rates_.Estimate(evidence, evidence.UsualMissRate()));
    chances.push_back(chance);
  }
  return chances;
}

}  // namespace moiety
