#include "engine/coordinator/suffix_index.h"

#include <algorithm>
#include <bit>

#include "base/mix.h"
#include "model/batch.h"

namespace moiety {
namespace {

constexpr int kPositionsPerChain = 8;  // In a full index, if no two had the same tokens before them.
constexpr int kMostVisits = 32;        // In one chain.

// Returns the chain for the tokens `back(1)` to `back(order)`.
template <class Back>
std::size_t ChainOf(int order, std::size_t chains, const Back& back) {
  std::uint64_t hash = 0;
  for (int distance = 1; distance <= order; ++distance) hash = Mix(hash + back(distance));
  return hash & (chains - 1);
}

}  // namespace

SuffixIndex::SuffixIndex(int capacity)
    : capacity_(static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::max(capacity, kLongestMatch))))) {
  for (Chains& chains : chains_) chains.latest.resize(capacity_ / kPositionsPerChain);
}

void SuffixIndex::Append(std::span<const TokenId> tokens) {
  const auto held = std::min(size_ + std::ssize(tokens), std::int64_t{capacity_});
  tokens_.resize(held);
  for (Chains& chains : chains_) chains.earlier.resize(held);
  for (const TokenId token : tokens) {
    for (int i = 0; i < Count(kOrders); ++i) {
      if (size_ < kOrders[i]) continue;
      auto& [latest, earlier] = chains_[i];
      std::int64_t& head =
          latest[ChainOf(kOrders[i], latest.size(), [&](int back) { return At(size_ - back); })];
      earlier[SlotOf(size_)] = static_cast<std::int32_t>(std::min<std::int64_t>(size_ - head, capacity_));
      head = size_;
    }
    tokens_[SlotOf(size_++)] = token;
  }
}

int SuffixIndex::MatchLength(std::span<const TokenId> context, std::int64_t next) const {
  const auto most = std::min<std::int64_t>({kLongestMatch, std::ssize(context), next - oldest()});
  int length = 0;
  for (auto token = context.rbegin(); length < most && *token != kNoToken && *token == At(next - 1 - length);
       ++token)
    ++length;
  return length;
}

std::vector<SuffixIndex::Match> SuffixIndex::Find(std::span<const TokenId> context, std::int64_t first,
                                                  int count) const {
  std::vector<Match> matches;
  const auto consider = [&](std::int64_t next, int least_length) {
    const int length = MatchLength(context, next);
    if (length >= least_length && At(next) != kNoToken) matches.push_back({next, length, At(next)});
  };
  for (int i = 0; i < Count(kOrders); ++i) {
    if (Count(context) < kOrders[i]) continue;
    const auto& [latest, earlier] = chains_[i];
    std::int64_t next =
        latest[ChainOf(kOrders[i], latest.size(), [&](int back) { return context.end()[-back]; })];
    for (int visits = 0; visits < kMostVisits && next > oldest(); ++visits, next -= earlier[SlotOf(next)])
      consider(next, kOrders[i]);
  }
  for (std::int64_t next = std::max(first, oldest()); next < std::min(first + count, size_); ++next)
    consider(next, 1);
  std::ranges::sort(matches, {}, &Match::next);
  matches.erase(std::unique(matches.begin(), matches.end()), matches.end());
  return matches;
}

}  // namespace moiety
