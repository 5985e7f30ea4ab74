#include "engine/coordinator/proposal.h"

#include <algorithm>
#include <array>

namespace moiety {
namespace {

// The least length of a match of each grade.
constexpr std::array<int, Evidence::kGrades> kMatchLengths = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64};

// The weight of an expected rate, as the number of misses that it counts for. So one miss does not overturn a
// low rate, and a few do.
constexpr double kExpectedMisses = 3;

}  // namespace

Evidence Evidence::OfMatch(Source source, int length) {
  return {source,
          static_cast<int>(std::ranges::upper_bound(kMatchLengths, length) - kMatchLengths.begin()) - 1};
}

Evidence Evidence::OfMtpHead(double probability) {
  return {Source::kMtpHead, std::clamp(static_cast<int>(probability * kGrades), 0, kGrades - 1)};
}

double Evidence::UsualMissRate() const {
  // A match gets surer about in proportion to its length.
  const auto halved_at = [&](double length) { return length / (length + kMatchLengths[grade]); };
  switch (source) {
    case Source::kCopy:
      return halved_at(1);
    case Source::kMatch:
      return halved_at(2.5);
    case Source::kContestedMatch:
      return halved_at(8);
    case Source::kEarlierReply:
      return halved_at(5);
    case Source::kMtpHead:
      return 1 - (grade + 0.5) / kGrades;
    case Source::kMask:
      return 0.001;
    case Source::kCaller:
      break;
  }
  return 0.1;
}

void MissRates::Record(Evidence evidence, bool missed) {
  Counts& counts = counts_[static_cast<int>(evidence.source)][evidence.grade];
  const double kept = 1 - counts.misses / (counts.trials + 1) / memory_;
  counts = {counts.trials * kept + 1, counts.misses * kept + (missed ? 1 : 0)};
}

double MissRates::Estimate(Evidence evidence, double expected) const {
  const Counts& counts = counts_[static_cast<int>(evidence.source)][evidence.grade];
  return (counts.misses + kExpectedMisses) / (counts.trials + kExpectedMisses / expected);
}

}  // namespace moiety
