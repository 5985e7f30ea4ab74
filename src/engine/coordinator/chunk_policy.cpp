#include "engine/coordinator/chunk_policy.h"

#include <algorithm>
#include <bit>

namespace moiety {
namespace {

constexpr int kUnlimitedTokens = 1 << 20;

// Attention costs little in the first positions, so they count as one doubling.
int DoublingOf(int position) { return std::bit_width(static_cast<unsigned>(position) / 1024); }

}  // namespace

// Where no step has been timed, a token is taken to cost twice as much with each doubling, which is the most.
int ChunkPolicy::Tokens(int position) const {
  if (config_.target <= Seconds(0)) return kUnlimitedTokens;
  const int doubling = DoublingOf(position);
  int timed = doubling;
  while (timed > 0 && tokens_[timed] == 0) --timed;
  return std::max(config_.least_tokens, tokens_[timed] >> (doubling - timed));
}

// Part of a step's time does not grow with its tokens. So scaling a quick step up gives too few and never too
// many, and repeating it converges.
void ChunkPolicy::Record(int position, int tokens, Seconds time) {
  const double scaled = tokens * (config_.target / std::max(time, Seconds(1e-6)));
  const int fitting = static_cast<int>(std::clamp<double>(scaled, 1, kUnlimitedTokens));
  int& known = tokens_[DoublingOf(position)];
  known = time < config_.target ? std::max(known, fitting) : fitting;
}

}  // namespace moiety
