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
    std::int64_t next = 0;      // The position after those tokens.
    int length = 0;             // 0 if there is no such place.
    bool is_contested = false;  // Whether a place that matches as far goes on with another token.
  };

  // `capacity` is rounded up to a power of two.
  explicit SuffixIndex(int capacity);

  std::int64_t size() const { return size_; }
  // No match or continuation reaches across a kNoToken.
  void Append(std::span<const TokenId> tokens);

  // Returns the longest match that a short search finds, and of equal ones the latest.
  Match Find(std::span<const TokenId> context) const;
  // Returns the longest match whose `next` is among `count` positions from `first`, and of equal ones the
  // first.
  Match FindAt(std::span<const TokenId> context, std::int64_t first, int count) const;
  // Returns up to `count` tokens from a match's `next` on.
  std::vector<TokenId> Continuation(std::int64_t next, int count) const;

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
  // Makes `best` the match at `next`, if that is longer.
  void Consider(std::span<const TokenId> context, std::int64_t next, Match& best) const;

  int capacity_;
  std::int64_t size_ = 0;
  std::vector<TokenId> tokens_;  // A ring.
  std::array<Chains, kOrders.size()> chains_;
};

}  // namespace moiety
