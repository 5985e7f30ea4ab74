#pragma once

#include <span>
#include <vector>

#include "engine/coordinator/sequence.h"
#include "engine/coordinator/stop_rules.h"

// The tokens that a draw may give. The caller's masks, allowed_token_ids, bad words and min_tokens all reach
// a worker as one mask for each draw.

namespace moiety {

TokenMask MaskOf(std::span<const TokenId> tokens);
bool Allows(const TokenMask& mask, TokenId token);

// Returns the masks for a sequence's next token, and for the one after each token of `draft`. Returns none if
// all of those draws may give any token.
std::vector<TokenMask> MasksFor(const Sequence& sequence, std::span<const TokenId> draft,
                                const StopRules& stops, int vocab_size);

}  // namespace moiety
