#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "moiety/request.h"

namespace moiety {

// A number for each feature of a proposed token.
struct Evidence {
  enum Feature {
    // Of all matches that go on with the token.
    kMatched,
    kLogLength,  // Of the longest.
    kInverseLength,
    kIsLongest,     // No match that goes on otherwise is longer.
    kResumesCopy,   // One lies at, or just after, the place that the request last copied from.
    kLogFrequency,  // Of the token itself, in the request.
    // Of those in one text: that there are any, their share of that text's matches, and their number.
    kInPrompt,
    kPromptShare,
    kPromptLogCount,
    kInReply,
    kReplyShare,
    kReplyLogCount,
    kInEarlierReply,
    kEarlierShare,
    kEarlierLogCount,

    kFromMtpHead,
    kMtpLogOdds,  // The head's own.
    kFromCaller,
    kFeatures,
  };

  // The value of a feature that is a token's only one. It is large so that its weight is learnt as fast as
  // those of a match's many features are together.
  static constexpr float kSoleFeature = 4;

  std::array<float, kFeatures> values{};
};

// A token that may come next.
struct Candidate {
  TokenId token = 0;
  Evidence evidence;
  // If the token would go on copying a passage of its request: the position after it there.
  std::optional<std::int64_t> copies_to;
};

// The estimate of which candidate will be drawn, if any: a softmax regression on their evidence, with one
// more outcome for "none". It learns from every token, at a slow rate for the engine and at a quick one for
// each request.
class AcceptanceModel {
 public:
  using Weights = std::array<float, Evidence::kFeatures>;

  AcceptanceModel();

  // Returns each candidate's chance. `own` is what the request has learnt, as a difference from the engine's
  // weights.
  std::vector<double> Chances(std::span<const Candidate> candidates, const Weights& own) const;
  void Learn(std::span<const Candidate> candidates, TokenId drawn, Weights& own);

 private:
  Weights weights_{};
};

}  // namespace moiety
