#include "engine/validation.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/arithmetic.h"
#include "base/require.h"

namespace moiety {
namespace {

// Keeps a StepResult small, since it has this many logprobs for every prompt position.
constexpr int kMaxPromptLogprobs = 128;
constexpr int kMaxDraftTokens = 63;
// The coordinator looks at every bad word for every draw.
constexpr int kMaxBadWords = 2048;
constexpr int kMaxBadWordTokens = 128;

void RequireToken(TokenId token, int vocab_size, std::string_view place) {
  if (token < 0 || token >= vocab_size) {
    Fail<InvalidArgumentError>("token id {} in {} is outside the vocabulary (0 to {})", token, place,
                               vocab_size - 1);
  }
}

void ValidateDiskOptions(const EngineOptions& options) {
  const std::int64_t expert_bytes = options.expert_memory_bytes.value_or(1);
  Require(expert_bytes > 0, "expert_memory_bytes", expert_bytes, "positive");
  Require(options.kv_cache_dir_bytes > 0, "kv_cache_dir_bytes", options.kv_cache_dir_bytes, "positive");
  if (options.expert_memory_bytes && options.device == "cuda" && !options.cpu_moe)
    Fail<InvalidArgumentError>(
        "expert_memory_bytes is for experts on CPUs, so with device 'cuda' it needs cpu_moe");
  if (options.kv_cache_dir && !options.enable_prefix_caching)
    Fail<InvalidArgumentError>("kv_cache_dir keeps prefixes, so it needs enable_prefix_caching");
  if (!options.kv_cache_dir && options.kv_cache_dir_bytes != EngineOptions().kv_cache_dir_bytes)
    Fail<InvalidArgumentError>("kv_cache_dir_bytes is set, but kv_cache_dir is not");
  Require(!options.weight_cache_dir.value_or("unset").empty(), "weight_cache_dir", "empty",
          "a folder's path");
  Require(!options.kv_cache_dir.value_or("unset").empty(), "kv_cache_dir", "empty", "a folder's path");
}

}  // namespace

void ValidateOptions(const EngineOptions& options) {
  RequireRange("data_parallel_size", options.data_parallel_size.value_or(1), 1, 256);
  RequireRange("tensor_parallel_size", options.tensor_parallel_size.value_or(1), 1, 256);
  RequireRange("pipeline_parallel_size", options.pipeline_parallel_size.value_or(1), 1, 256);
  RequireRange("expert_parallel_size", options.expert_parallel_size.value_or(1), 1, 1024);
  RequireRange("expert_only_ranks", options.expert_only_ranks, 0, 1023);
  RequireRange("local_ranks", options.local_ranks.value_or(0), 0, 1024);
  RequireRange("master_port", options.master_port.value_or(1), 1, 65535);
  RequireRange("expert_copies", options.expert_copies, 1, 8);
  RequireRange("num_redundant_experts", options.num_redundant_experts, 0, 2048);
  RequireRange("eplb_interval", options.eplb_interval, 1, 1'000'000);
  RequireRange("num_layers", options.num_layers.value_or(1), 1, 256);
  Require(options.join_timeout > 0, "join_timeout", options.join_timeout, "positive");
  Require(options.recovery_timeout >= 0, "recovery_timeout", options.recovery_timeout, "0 or more");
  Require(options.overlap == "auto" || options.overlap == "on" || options.overlap == "off", "overlap",
          Quoted(options.overlap), "auto or on or off");
  Require(options.device == "cpu" || options.device == "cuda", "device", Quoted(options.device),
          "cpu or cuda");
  Require(!options.cpu_moe || options.device == "cuda", "device", Quoted(options.device), "cuda for cpu_moe");
  RequireRange("threads", options.threads.value_or(1), 1, 1024);
  RequireRange("max_num_seqs", options.max_num_seqs, 1, 4096);
  RequireRange("max_num_batched_tokens", options.max_num_batched_tokens, 1, 32768);
  RequireRange("num_speculative_tokens", options.speculative_config.num_speculative_tokens.value_or(0), 0,
               kMaxDraftTokens);
  const int max_model_len = options.max_model_len.value_or(1);
  Require(max_model_len > 0, "max_model_len", max_model_len, "positive");
  const std::int64_t kv_bytes = options.kv_cache_memory_bytes.value_or(1);
  Require(kv_bytes > 0, "kv_cache_memory_bytes", kv_bytes, "positive");
  Require(options.heartbeat_timeout >= 0.05, "heartbeat_timeout", options.heartbeat_timeout,
          "at least 0.05 seconds");
  RequireRange("prefill_step_seconds", options.prefill_step_seconds.value_or(0), 0, 3600);
  ValidateDiskOptions(options);
}

void ValidateParams(const SamplingParams& params, int vocab_size) {
  Require(params.temperature >= 0 && std::isfinite(params.temperature), "temperature", params.temperature,
          "finite and not negative");
  Require(params.top_k >= -1, "top_k", params.top_k, "positive, or 0 or -1 for all tokens");
  Require(params.top_p > 0 && params.top_p <= 1, "top_p", params.top_p, "above 0 and at most 1");
  RequireRange("min_p", params.min_p, 0, 1);
  Require(params.repetition_penalty > 0 && std::isfinite(params.repetition_penalty), "repetition_penalty",
          params.repetition_penalty, "finite and positive");
  RequireRange("presence_penalty", params.presence_penalty, -2, 2);
  RequireRange("frequency_penalty", params.frequency_penalty, -2, 2);
  const int max_tokens = params.max_tokens.value_or(1);
  Require(max_tokens > 0, "max_tokens", max_tokens, "positive");
  Require(params.min_tokens >= 0 && params.min_tokens <= params.max_tokens.value_or(params.min_tokens),
          "min_tokens", params.min_tokens, "from 0 to max_tokens");
  RequireRange("logprobs", params.logprobs.value_or(0), 0, vocab_size);
  RequireRange("prompt_logprobs", params.prompt_logprobs.value_or(0), 0,
               std::min(vocab_size, kMaxPromptLogprobs));
  for (const TokenId token : params.stop_token_ids) RequireToken(token, vocab_size, "stop_token_ids");
  for (const TokenId token : params.allowed_token_ids) RequireToken(token, vocab_size, "allowed_token_ids");
  RequireRange("the number of bad words", Count(params.bad_words_token_ids), 0, kMaxBadWords);
  for (const std::vector<TokenId>& word : params.bad_words_token_ids) {
    RequireRange("the number of tokens in a bad word", Count(word), 1, kMaxBadWordTokens);
    for (const TokenId token : word) RequireToken(token, vocab_size, "bad_words");
  }
  for (const auto& [token, bias] : params.logit_bias) {
    RequireToken(token, vocab_size, "logit_bias");
    RequireRange("a value of logit_bias", bias, -100, 100);
  }
}

void ValidateLength(std::int64_t tokens, int max_model_len, int room) {
  if (tokens == 0) Fail<InvalidArgumentError>("the prompt is empty");
  if (tokens + room > max_model_len) {
    Fail<InvalidArgumentError>("the prompt is too long: it has {} tokens, and max_model_len is {}{}", tokens,
                               max_model_len, room > 0 ? ", for the prompt and the answer together" : "");
  }
}

int CheckedPromptLen(std::optional<int> prompt_len, int tokens) {
  RequireRange("prompt_len", prompt_len.value_or(0), 0, tokens);
  return prompt_len.value_or(tokens);
}

void ValidateTokens(std::span<const TokenId> prompt, int vocab_size) {
  for (const TokenId token : prompt) RequireToken(token, vocab_size, "the prompt");
}

void ValidateMask(const TokenMask& allowed, int vocab_size) {
  const auto first = std::ranges::find_if(allowed, [](std::uint8_t bits) { return bits != 0; });
  if (first == allowed.end() || 8 * (first - allowed.begin()) + std::countr_zero(*first) >= vocab_size)
    Fail<InvalidArgumentError>("the token mask allows no token");
}

void ValidateDraft(std::span<const TokenId> draft, std::span<const TokenMask> masks, int vocab_size) {
  if (masks.size() != draft.size() + 1)
    Fail<InvalidArgumentError>("a draft of {} tokens needs a mask after each, but has {}", draft.size(),
                               Count(masks) - 1);
  for (const TokenMask& mask : masks) ValidateMask(mask, vocab_size);
  for (const TokenId token : draft) RequireToken(token, vocab_size, "the draft");
}

void ValidateEmbeddings(const Request& request, int hidden) {
  if (request.params.prompt_logprobs)
    Fail<InvalidArgumentError>("prompt_logprobs needs a prompt of token ids");
  if (request.prompt_len) Fail<InvalidArgumentError>("prompt_len needs a prompt of token ids");
  if (!request.prompt.empty()) Fail<InvalidArgumentError>("a request has both token ids and prompt_embeds");
  if (request.prompt_embeds.size() % hidden != 0) {
    Fail<InvalidArgumentError>("prompt_embeds has {} values, but it must have rows of {}",
                               request.prompt_embeds.size(), hidden);
  }
  for (const float value : request.prompt_embeds)
    Require(std::isfinite(value), "a value of prompt_embeds", value, "finite");
}

}  // namespace moiety
