#include "engine/validation.h"

#include <cmath>

#include "base/error.h"

namespace moiety {
namespace {

// Comparisons are written so that a NaN fails them.
template <class T>
void Require(bool holds, std::string_view name, const T& value, std::string_view rule) {
  if (!holds) Fail<InvalidArgumentError>("{} is {}, but it must be {}", name, value, rule);
}

template <class T>
void RequireRange(std::string_view name, T value, std::type_identity_t<T> min, std::type_identity_t<T> max) {
  if (!(value >= min && value <= max)) Require(false, name, value, fmt::format("from {} to {}", min, max));
}

void RequireToken(TokenId token, int vocab_size, std::string_view place) {
  if (token < 0 || token >= vocab_size) {
    Fail<InvalidArgumentError>("token id {} in {} is outside the vocabulary (0 to {})", token, place,
                               vocab_size - 1);
  }
}

}  // namespace

void ValidateOptions(const EngineOptions& options) {
  RequireRange("data_parallel_size", options.data_parallel_size, 1, 256);
  RequireRange("threads", options.threads.value_or(1), 1, 1024);
  Require(options.dtype == "auto" || options.dtype == "float32", "dtype", Quoted(options.dtype),
          "auto or float32");
  const std::string quantization = options.quantization.value_or("int8");
  Require(quantization == "int8", "quantization", Quoted(quantization), "int8, or unset");
  RequireRange("max_num_seqs", options.max_num_seqs, 1, 4096);
  RequireRange("max_num_batched_tokens", options.max_num_batched_tokens, 1, 32768);
  const int max_model_len = options.max_model_len.value_or(1);
  Require(max_model_len > 0, "max_model_len", max_model_len, "positive");
  const std::int64_t kv_bytes = options.kv_cache_memory_bytes.value_or(1);
  Require(kv_bytes > 0, "kv_cache_memory_bytes", kv_bytes, "positive");
  Require(options.heartbeat_timeout >= 0.05, "heartbeat_timeout", options.heartbeat_timeout,
          "at least 0.05 seconds");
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
  RequireRange("logprobs", params.logprobs.value_or(0), 0, vocab_size);
  for (const TokenId token : params.stop_token_ids) RequireToken(token, vocab_size, "stop_token_ids");
  for (const auto& [token, bias] : params.logit_bias) {
    RequireToken(token, vocab_size, "logit_bias");
    RequireRange("a value of logit_bias", bias, -100, 100);
  }
}

void ValidatePrompt(std::span<const TokenId> prompt, int vocab_size, int max_model_len, int room) {
  if (prompt.empty()) Fail<InvalidArgumentError>("the prompt is empty");
  if (std::ssize(prompt) + room > max_model_len) {
    Fail<InvalidArgumentError>("the prompt is too long: it has {} tokens, and max_model_len is {}{}",
                               prompt.size(), max_model_len, room > 0 ? " with the answer" : "");
  }
  for (const TokenId token : prompt) RequireToken(token, vocab_size, "the prompt");
}

}  // namespace moiety
