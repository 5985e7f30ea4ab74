#include "engine/coordinator/drafter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "model/batch.h"

namespace moiety {
namespace {

// The latest tokens that are searched, of a request and of all earlier replies together. A token takes 19
// bytes.
constexpr int kSearchedTokens = 1 << 18;
// Replies are kept for the scopes that were used last. Salts may be many, so each has fewer tokens.
constexpr int kKeptScopes = 32;
constexpr int kSaltedTokens = 1 << 15;

// A proposal ends with the first token whose chance, with those before it, is too low to pay for a position.
constexpr double kLeastChance = 0.08;

// A head's probabilities are taken to be no nearer to 0 or 1 than this.
constexpr float kLeastDoubt = 0.002F;

Candidate FromMtpHead(const Logprob& drafted) {
  const float probability = std::clamp(std::exp(drafted.logprob), kLeastDoubt, 1 - kLeastDoubt);
  Candidate candidate{drafted.token};
  candidate.evidence.values[Evidence::kFromMtpHead] = Evidence::kSoleFeature;
  candidate.evidence.values[Evidence::kMtpLogOdds] = std::log(probability / (1 - probability));
  return candidate;
}

Candidate FromCaller(TokenId token) {
  Candidate candidate{token};
  candidate.evidence.values[Evidence::kFromCaller] = Evidence::kSoleFeature;
  return candidate;
}

bool AllowsOneToken(const TokenMask& mask) {
  return std::transform_reduce(mask.begin(), mask.end(), 0, std::plus(),
                               [](std::uint8_t bits) { return std::popcount(bits); }) == 1;
}

// Follows a copy over `token`, if that is a candidate which goes on with one.
void FollowCopy(std::span<const Candidate> candidates, TokenId token,
                std::optional<std::int64_t>& copied_to) {
  const auto found = std::ranges::find(candidates, token, &Candidate::token);
  if (found != candidates.end() && found->copies_to) copied_to = found->copies_to;
}

}  // namespace

Drafter::Drafter(DraftMethod method, int max_draft, int max_model_len)
    : method_(method), max_draft_(max_draft), max_model_len_(max_model_len) {}

std::shared_ptr<SuffixIndex> Drafter::RepliesOf(const CacheScope& scope) {
  const auto found = std::ranges::find_if(replies_, [&](const auto& each) { return each.first == scope; });
  if (found != replies_.end()) {
    replies_.splice(replies_.begin(), replies_, found);
  } else {
    const bool is_salted = scope.salt != KvKey{};
    replies_.emplace_front(scope, std::make_shared<SuffixIndex>(is_salted ? kSaltedTokens : kSearchedTokens));
    if (Count(replies_) > kKeptScopes) replies_.pop_back();
  }
  return replies_.front().second;
}

void Drafter::Advance(const Sequence& sequence, int added, std::span<const Logprob> mtp_draft) {
  if (max_draft_ == 0) return;
  History& history = histories_[sequence.id];
  const bool was_right = Learn(std::span(sequence.tokens).last(added), history);
  // The rest of a right proposal stays, so that a long copy costs one search for each token even if none is
  // checked.
  std::vector<Guess>& proposal = history.proposal;
  proposal.erase(proposal.begin(),
                 was_right && method_ != DraftMethod::kMtp ? proposal.begin() + added : proposal.end());
  if (method_ != DraftMethod::kMtp) return ProposeMatches(sequence, history);
  for (const Logprob& drafted : mtp_draft) proposal.push_back(Likeliest({FromMtpHead(drafted)}, history));
}

bool Drafter::Learn(std::span<const TokenId> drawn, History& history) {
  for (int i = 0; i < Count(drawn); ++i) {
    if (i == Count(history.proposal)) return false;
    const Guess& guess = history.proposal[i];
    model_.Learn(guess.candidates, drawn[i], history.own_weights);
    FollowCopy(guess.candidates, drawn[i], history.copied_to);
    if (guess.token != drawn[i]) return false;
  }
  return true;
}

void Drafter::ProposeMatches(const Sequence& sequence, History& history) {
  if (method_ == DraftMethod::kSuffix && !history.replies) history.replies = RepliesOf(sequence.scope);
  SuffixMatcher& matcher = history.matcher
                               ? *history.matcher
                               : history.matcher.emplace(std::min(max_model_len_, kSearchedTokens),
                                                         sequence.prompt_len, history.replies.get());
  const std::vector<TokenId>& tokens = sequence.tokens;
  matcher.Update(tokens);
  std::vector<TokenId> context(tokens.end() - std::min(Count(tokens), SuffixIndex::kLongestMatch),
                               tokens.end());
  std::optional<std::int64_t> copied_to = history.copied_to;
  std::vector<Guess> earlier = std::exchange(history.proposal, {});
  // One token more than a draft can have, so that the draw after a whole draft is learnt from too.
  double chance = 1;
  for (int i = 0; i <= max_draft_ && chance >= kLeastChance; ++i) {
    const bool is_known = i < Count(earlier) && !earlier[i].candidates.empty();
    std::vector<Candidate> candidates =
        is_known ? std::move(earlier[i].candidates) : matcher.Candidates(context, copied_to);
    if (candidates.empty()) return;
    const Guess& guess = history.proposal.emplace_back(Likeliest(std::move(candidates), history));
    if (i < Count(earlier) && earlier[i].token != guess.token) earlier.clear();
    chance *= guess.chance;
    context.push_back(guess.token);
    FollowCopy(guess.candidates, guess.token, copied_to);
  }
}

Guess Drafter::Likeliest(std::vector<Candidate> candidates, const History& history) const {
  const std::vector<double> chances = model_.Chances(candidates, history.own_weights);
  const auto best = std::ranges::max_element(chances);
  const TokenId token = candidates[best - chances.begin()].token;
  return {token, *best, std::move(candidates)};
}

// If the caller has only shortened the proposal, its rest stays to be learnt from, though it cannot be
// checked.
void Drafter::Adopt(const Sequence& sequence, std::span<const TokenId> draft) {
  if (draft.empty()) return;
  History& history = histories_[sequence.id];
  std::vector<Guess>& proposal = history.proposal;
  for (int i = 0; i < Count(draft); ++i) {
    if (i == Count(proposal) || proposal[i].token != draft[i]) {
      proposal.resize(i);
      proposal.push_back(Likeliest({FromCaller(draft[i])}, history));
    }
    if (AllowsOneToken(sequence.masks.value()[i])) proposal[i] = {draft[i], 1};
  }
}

void Drafter::Forget(const Sequence& sequence) {
  if (histories_.erase(sequence.id) == 0 || method_ != DraftMethod::kSuffix) return;
  const std::shared_ptr<SuffixIndex> replies = RepliesOf(sequence.scope);
  replies->Append(std::span(sequence.tokens).subspan(sequence.prompt_len));
  replies->Append(std::array{kNoToken});
}

std::span<const Guess> Drafter::Proposal(const Sequence& sequence) const {
  const auto found = histories_.find(sequence.id);
  return found == histories_.end() ? std::span<const Guess>() : found->second.proposal;
}

}  // namespace moiety
