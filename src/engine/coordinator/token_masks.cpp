#include "engine/coordinator/token_masks.h"

#include <algorithm>
#include <functional>

namespace moiety {
namespace {

// Returns whether the generated tokens, followed by `draft`, end with `run`.
bool ReplyEndsWith(const Sequence& sequence, std::span<const TokenId> draft, std::span<const TokenId> run) {
  const std::span reply = std::span(sequence.tokens).subspan(sequence.prompt_len);
  const std::size_t drafted = std::min(run.size(), draft.size());
  const std::size_t earlier = run.size() - drafted;
  return earlier <= reply.size() && std::ranges::equal(run.last(drafted), draft.last(drafted)) &&
         std::ranges::equal(run.first(earlier), reply.last(earlier));
}

// Returns the tokens that must not follow `draft`.
std::vector<TokenId> BannedTokens(const Sequence& sequence, std::span<const TokenId> draft,
                                  const StopRules& stops) {
  const SamplingParams& params = sequence.params.value();
  std::vector<TokenId> banned;
  if (sequence.new_tokens() + Count(draft) < params.min_tokens) {
    banned = params.stop_token_ids;
    if (!params.ignore_eos) banned.insert(banned.end(), stops.end_tokens.begin(), stops.end_tokens.end());
  }
  for (const std::span<const TokenId> word : params.bad_words_token_ids) {
    if (ReplyEndsWith(sequence, draft, word.first(word.size() - 1))) banned.push_back(word.back());
  }
  return banned;
}

void Intersect(TokenMask& mask, const TokenMask& other) {
  mask.resize(std::min(mask.size(), other.size()));
  std::ranges::transform(mask, other, mask.begin(), std::bit_and<std::uint8_t>());
}

}  // namespace

TokenMask MaskOf(std::span<const TokenId> tokens) {
  TokenMask mask(tokens.empty() ? 0 : std::ranges::max(tokens) / 8 + 1);
  for (const TokenId token : tokens) mask[token / 8] |= 1U << token % 8;
  return mask;
}

bool Allows(const TokenMask& mask, TokenId token) {
  return token >= 0 && token / 8 < Count(mask) && (mask[token / 8] >> token % 8 & 1) != 0;
}

std::vector<TokenMask> MasksFor(const Sequence& sequence, std::span<const TokenId> draft,
                                const StopRules& stops, int vocab_size) {
  std::vector<std::vector<TokenId>> banned(draft.size() + 1);
  for (int draw = 0; draw < Count(banned); ++draw)
    banned[draw] = BannedTokens(sequence, draft.first(draw), stops);
  if (!sequence.masks && sequence.allowed_tokens.empty() &&
      std::ranges::all_of(banned, &std::vector<TokenId>::empty))
    return {};

  std::vector<TokenMask> masks;
  for (int draw = 0; draw < Count(banned); ++draw) {
    TokenMask& mask = masks.emplace_back(sequence.masks ? sequence.masks->at(draw)
                                                        : TokenMask(CeilDiv(vocab_size, 8), 0xff));
    if (!sequence.allowed_tokens.empty()) Intersect(mask, sequence.allowed_tokens);
    for (const TokenId token : banned[draw]) {
      if (Allows(mask, token)) mask[token / 8] ^= 1U << token % 8;
    }
  }
  return masks;
}

}  // namespace moiety
