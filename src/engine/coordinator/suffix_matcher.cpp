#include "engine/coordinator/suffix_matcher.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

namespace moiety {
namespace {

// A match of this length is taken to be a copy. After an edit, a copy mostly goes on within a few tokens of
// where it stopped, so a match there counts for as much as a somewhat longer one elsewhere.
constexpr int kCopyLength = 7;
constexpr int kResumeWithin = 24;
constexpr int kResumeBonus = 4;

constexpr int kMostFrequent = 32;

enum Text { kPrompt, kReply, kEarlierReplies, kTexts };
// By text, the first of its three features.
constexpr std::array kTextFeatures = {Evidence::kInPrompt, Evidence::kInReply, Evidence::kInEarlierReply};

// A summary of some matches.
struct Support {
  void Add(Text text, int length) {
    ++counts[text];
    votes[text] += static_cast<float>(length * length);
    longest = std::max(longest, length);
  }

  std::array<int, kTexts> counts{};
  std::array<float, kTexts> votes{};
  int longest = 0;
  bool resumes_copy = false;
  // The match in the request that is likeliest to be what is copied, and its length with any bonus.
  SuffixIndex::Match source;
  int source_worth = 0;
};

Evidence EvidenceOf(const Support& own, const Support& all, int frequency) {
  const auto log = [](int count) { return std::log2(static_cast<float>(count)); };
  Evidence evidence;
  auto& values = evidence.values;
  values[Evidence::kMatched] = 1;
  values[Evidence::kLogLength] = log(own.longest);
  values[Evidence::kInverseLength] = 1 / static_cast<float>(own.longest);
  values[Evidence::kIsLongest] = own.longest == all.longest ? 1 : 0;
  values[Evidence::kResumesCopy] = own.resumes_copy ? 1 : 0;
  values[Evidence::kLogFrequency] = log(1 + std::min(frequency, kMostFrequent));
  for (int text = 0; text < kTexts; ++text) {
    if (own.counts[text] == 0) continue;
    values[kTextFeatures[text]] = 1;
    values[kTextFeatures[text] + 1] = own.votes[text] / all.votes[text];
    values[kTextFeatures[text] + 2] = log(own.counts[text]);
  }
  return evidence;
}

}  // namespace

void SuffixMatcher::Update(std::span<const TokenId> tokens) {
  const std::span added = tokens.subspan(text_.size());
  for (const TokenId token : added) ++frequencies_[token];
  text_.Append(added);
}

std::vector<Candidate> SuffixMatcher::Candidates(std::span<const TokenId> context,
                                                 std::optional<std::int64_t> copied_to) const {
  std::map<TokenId, Support> by_token;
  Support all;
  for (const SuffixIndex::Match& match :
       text_.Find(context, copied_to.value_or(0), copied_to ? kResumeWithin : 0)) {
    Support& support = by_token[match.token];
    for (Support* each : {&support, &all})
      each->Add(match.next < prompt_len_ ? kPrompt : kReply, match.length);
    const bool resumes = copied_to && match.next >= *copied_to && match.next < *copied_to + kResumeWithin;
    support.resumes_copy |= resumes;
    if (const int worth = match.length + (resumes ? kResumeBonus : 0); worth > support.source_worth) {
      support.source = match;
      support.source_worth = worth;
    }
  }
  if (earlier_replies_ != nullptr) {
    for (const SuffixIndex::Match& match : earlier_replies_->Find(context)) {
      for (Support* each : {&by_token[match.token], &all}) each->Add(kEarlierReplies, match.length);
    }
  }

  std::vector<Candidate> candidates;
  for (const auto& [token, support] : by_token) {
    const auto frequency = frequencies_.find(token);
    candidates.push_back(
        {token, EvidenceOf(support, all, frequency == frequencies_.end() ? 0 : frequency->second)});
    if (support.source.length >= kCopyLength) candidates.back().copies_to = support.source.next + 1;
  }
  return candidates;
}

}  // namespace moiety
