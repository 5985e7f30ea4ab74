#pragma once

#include <vector>

#include "moiety/request.h"

namespace moiety {

// The reason for which a token is proposed. Tokens with equal evidence are taken to be accepted equally
// often.
struct Evidence {
  enum class Source {
    kCopy,            // A match at, or just after, the place that the request last copied from.
    kMatch,           // A match elsewhere in the request.
    kContestedMatch,  // One of several matches that go on differently.
    kEarlierReply,
    kMtpHead,
    kMask,  // The only token that its mask allows.
    kCaller,
  };
  static constexpr int kSources = static_cast<int>(Source::kCaller) + 1;
  static constexpr int kGrades = 12;

  static Evidence OfMatch(Source source, int length);
  // `probability` is the head's own for the token.
  static Evidence OfMtpHead(double probability);

  // Returns the share of rejections to expect before any has been counted.
  double UsualMissRate() const;

  Source source = Source::kCaller;
  int grade = 0;  // Rises with a match's length, or with the head's confidence.
};

// A guess at a sequence's next tokens.
struct Proposal {
  void Add(TokenId token, Evidence reason) {
    tokens.push_back(token);
    evidence.push_back(reason);
  }

  std::vector<TokenId> tokens;
  std::vector<Evidence> evidence;  // By token.
};

// Recent counts of how often proposed tokens were wrong, given that those before them were right.
class MissRates {
 public:
  // The counts reach back over about `memory` misses of each evidence.
  explicit MissRates(double memory) : memory_(memory) {}

  void Record(Evidence evidence, bool missed);
  // Returns the rate, which with few counts is near `expected`.
  double Estimate(Evidence evidence, double expected) const;

 private:
  struct Counts {
    double trials = 0;
    double misses = 0;
  };

  double memory_;
  Counts counts_[Evidence::kSources][Evidence::kGrades];
};

}  // namespace moiety
