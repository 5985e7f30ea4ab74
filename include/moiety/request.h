#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

/// A request's sampling parameters and its output.

namespace moiety {

using TokenId = std::int32_t;
using RequestId = std::uint64_t;

/// The settings for sampling a request's tokens. They apply in this order: bias, penalties, temperature,
/// min-p, top-k, top-p.
struct SamplingParams {
  float temperature = 1;  ///< 0 takes the most likely token.
  int top_k = 0;          ///< 0 or -1 keeps every token.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;  ///< Counts prompt and generated tokens.
  float presence_penalty = 0;    ///< Counts generated tokens.
  float frequency_penalty = 0;   ///< Counts generated tokens.
  std::map<TokenId, float> logit_bias;

  /// Sampling's random numbers depend on (seed, sample_index, position) alone. The engine picks a missing
  /// seed.
  std::optional<std::uint64_t> seed;
  int sample_index = 0;

  std::optional<int> max_tokens = 16;  ///< Unset: until the context is full.
  bool ignore_eos = false;
  std::vector<TokenId> stop_token_ids;

  /// Report the log-probability of each sampled token, and of this many most likely ones.
  std::optional<int> logprobs;
  /// Report the log-probability of each prompt token but the first, and of this many most likely ones. Such a
  /// prompt is not taken from the prefix cache.
  std::optional<int> prompt_logprobs;

  int min_tokens = 0;  ///< No token that would end the request is sampled before it has this many.
  std::vector<TokenId> allowed_token_ids;  ///< The only tokens that may be sampled. Empty allows all.
  /// Runs of tokens that must not be generated: a run's last token is never sampled after its others.
  std::vector<std::vector<TokenId>> bad_words_token_ids;
};

/// Every field of SamplingParams, in order. The wire format and the Python bindings are made from this list,
/// and do not compile if it lacks a field.
#define MOIETY_SAMPLING_PARAMS(X)                                                                  \
  X(temperature), X(top_k), X(top_p), X(min_p), X(repetition_penalty), X(presence_penalty),        \
      X(frequency_penalty), X(logit_bias), X(seed), X(sample_index), X(max_tokens), X(ignore_eos), \
      X(stop_token_ids), X(logprobs), X(prompt_logprobs), X(min_tokens), X(allowed_token_ids),     \
      X(bad_words_token_ids)

/// A bit mask of the tokens that may be sampled: token `t` if bit `t % 8` of byte `t / 8` is set. The mask
/// may be shorter than the vocabulary.
using TokenMask = std::vector<std::uint8_t>;

/// A log-probability under the model's own distribution, before any sampling step.
struct Logprob {
  TokenId token = 0;
  float logprob = 0;
  int rank = 0;  ///< 1 is the most likely token.

  bool operator==(const Logprob&) const = default;
};

enum class FinishReason {
  kNone,         ///< More output follows.
  kStop,         ///< An end token or a stop token was sampled. It is the last of `token_ids`.
  kLength,       ///< `max_tokens` or the context limit was reached.
  kError,        ///< See `Output::error`.
  kUnavailable,  ///< Lost ranks were not replaced in time. `Output::error` says what is missing.
};

/// A report on the prefill of a request's prompt.
struct PromptReport {
  int cached_tokens = 0;     ///< Prompt tokens that the prefix cache had.
  double queue_seconds = 0;  ///< The time until the request's first step, to within about 10 ms.
  /// If asked for, a list for each token but the first, in the form of `Output::logprobs`.
  std::vector<std::vector<Logprob>> logprobs;
};

/// What a request has produced since it was last read.
struct Output {
  RequestId id = 0;
  std::vector<TokenId> token_ids;
  /// If asked for, one list per token: the sampled token, then the other most likely ones by rank.
  std::vector<std::vector<Logprob>> logprobs;
  /// For `Engine::SubmitLogits`: whole rows, one per position. See also `Request::draft_logits`.
  std::vector<float> logits;
  FinishReason finish_reason = FinishReason::kNone;
  std::string error;
  std::optional<PromptReport> prompt;  ///< Comes with the first token.
  /// For a request with token masks: the engine's guess at the next tokens, for `Engine::AllowDraft`.
  std::vector<TokenId> draft;

  bool finished() const { return finish_reason != FinishReason::kNone; }
  bool empty() const { return !finished() && token_ids.empty() && logits.empty(); }

  /// Adds the later output of the same request.
  void Append(Output later);
};

}  // namespace moiety
