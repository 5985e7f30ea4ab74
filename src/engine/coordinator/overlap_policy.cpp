#include "engine/coordinator/overlap_policy.h"

#include <algorithm>
#include <bit>

namespace moiety {
namespace {

constexpr double kLeastWaitingShare = 0.03;
// The slower choice is tried again once in this many steps, which costs at most about 1%.
constexpr std::uint64_t kRetryPeriod = 64;

int BucketOf(int tokens) { return std::bit_width(static_cast<unsigned>(tokens)); }

}  // namespace

double OverlapPolicy::Recent::least() const {
  return *std::min_element(values_.begin(),
                           values_.begin() + std::min<std::uint64_t>(count_, values_.size()));
}

int OverlapPolicy::MicroBatches(int tokens) {
  if (tokens < 2 || mode_ == Overlap::kOff) return 1;
  if (mode_ == Overlap::kOn) return 2;
  SizeBucket& size = buckets_[BucketOf(tokens)];
  if (!size.whole.known() || size.waiting_share.least() < kLeastWaitingShare) return 1;
  if (!size.split.known()) return 2;
  const bool retries = ++size.steps % kRetryPeriod == 0;
  return (size.split.least() < size.whole.least()) != retries ? 2 : 1;
}

void OverlapPolicy::Record(int tokens, int micro_batches, std::int64_t step_us, std::int64_t waiting_us) {
  SizeBucket& size = buckets_[BucketOf(tokens)];
  const auto time = static_cast<double>(std::max<std::int64_t>(step_us, 1));
  (micro_batches == 1 ? size.whole : size.split).Add(time / tokens);
  if (micro_batches == 1) size.waiting_share.Add(static_cast<double>(waiting_us) / time);
}

}  // namespace moiety
