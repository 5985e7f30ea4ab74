#pragma once

#include <span>

#include "moiety/engine.h"

// Checks of the callers' input. Each throws an InvalidArgumentError that names the setting and its value.

namespace moiety {

void ValidateOptions(const EngineOptions& options);
void ValidateParams(const SamplingParams& params, int vocab_size);

// Checks a prompt's length. `room` is how many more tokens the context must be able to take.
void ValidateLength(std::int64_t tokens, int max_model_len, int room);
// Returns the prompt_len that holds for a request of that many tokens.
int CheckedPromptLen(std::optional<int> prompt_len, int tokens);
void ValidateTokens(std::span<const TokenId> prompt, int vocab_size);
void ValidateMask(const TokenMask& allowed, int vocab_size);
void ValidateDraft(std::span<const TokenId> draft, std::span<const TokenMask> masks, int vocab_size);
void ValidateEmbeddings(const Request& request, int hidden);

}  // namespace moiety
