#include "engine/coordinator/suffix_index.h"

#include <algorithm>
#include <bit>

#include "base/mix.h"
#include "model/batch.h"

namespace moiety {
namespace {

constexpr int kPositionsPerChain = 8;  // In a full index, if no two had the same tokens before them.
constexpr int kMostVisits = 48;        // In one chain.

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

void SuffixIndex::Consider(std::span<const TokenId> context, std::int64_t next, Match& best) const {
  if (At(next) == kNoToken) return;
  const auto most = std::min<std::int64_t>({kLongestMatch, std::ssize(context), next - oldest()});
  int length = 0;
  for (auto token = context.rbegin(); length < most && *token != kNoToken && *token == At(next - 1 - length);
       ++token)
    ++length;
  if (length > best.length) best = {next, length};
  if (length > 0 && length == best.length && At(next) != At(best.next)) best.is_contested = true;
}

SuffixIndex::Match SuffixIndex::Find(std::span<const TokenId> context) const {
  Match best;
  for (int i = 0; i < Count(kOrders) && best.length == 0; ++i) {
    if (Count(context) < kOrders[i]) continue;
    const auto& [latest, earlier] = chains_[i];
    std::int64_t next =
        latest[ChainOf(kOrders[i], latest.size(), [&](int back) { return context.end()[-back]; })];
    for (int visits = 0; visits < kMostVisits && next > oldest(); ++visits, next -= earlier[SlotOf(next)])
      Consider(context, next, best);
    // A shorter match is here only by its hash, and a better one may be in the next order's chain.
    if (best.length < kOrders[i]) best = {};
  }
  return best;
}

SuffixIndex::Match SuffixIndex::FindAt(std::span<const TokenId> context, std::int64_t first,
                                       int count) const {
  Match best;
  for (std::int64_t next = std::max(first, oldest()); next < std::min(first + count, size_); ++next)
    Consider(context, next, best);
  return best;
}

std::vector<TokenId> SuffixIndex::Continuation(std::int64_t next, int count) const {
  std::vector<TokenId> tokens;
  // A match that runs into the text's end is a repetition, which goes on with its own tokens.
  for (int i = 0; i < count; ++i) {
    const TokenId token = At(next + i % (size_ - next));
    if (token == kNoToken) break;
    tokens.push_back(token);
  }
  return tokens;
}

}  // namespace moiety
