#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "moiety/request.h"

namespace moiety {

// A growing text, in which the end of another can be looked up. It keeps only its latest tokens.
//
// As in LZ77, positions are chained by a hash of the tokens before them. There are chains for several
// lengths, since a search follows each only a short way, and a long match must not be lost among many short
// ones.
class SuffixIndex {
 public:
  static constexpr int kLongestMatch = 64;

  // A place where the text has the context's last tokens.
  struct Match {
    std::int64_t next = 0;  // The position after those tokens.
    int length = 0;
    TokenId token = 0;  // The one at `next`.

    bool operator==(const Match&) const = default;
  };

  // `capacity` is rounded up to a power of two.
  explicit SuffixIndex(int capacity);

  std::int64_t size() const { return size_; }
  // No match reaches across a kNoToken.
  void Append(std::span<const TokenId> tokens);

  // Returns the latest matches of each of several least lengths, and all whose `next` is among `count`
  // positions from `first`. They are in order of position.
  std::vector<Match> Find(std::span<const TokenId> context, std::int64_t first = 0, int count = 0) const;

 private:
  static constexpr std::array kOrders = {8, 3, 1};

  // The chains of one order.
  struct Chains {
    std::vector<std::int64_t> latest;   // By hash. 0 ends a chain, since nothing precedes that position.
    std::vector<std::int32_t> earlier;  // By position: the distance to the one before it in its chain.
  };

  std::int64_t oldest() const { return size_ - std::ssize(tokens_); }
  std::int64_t SlotOf(std::int64_t position) const { return position & (capacity_ - 1); }
  TokenId At(std::int64_t position) const { return tokens_[SlotOf(position)]; }
  int MatchLength(std::span<const TokenId> context, std::int64_t next) const;

  int capacity_;
  std::int64_t size_ = 0;
  std::vector<TokenId> tokens_;  // A ring.
  std::array<Chains, kOrders.size()> chains_;
};

}  // namespace moiety
