#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/arithmetic.h"
#include "engine/coordinator/cache_manager.h"
#include "engine/coordinator/cache_scope.h"
#include "engine/coordinator/kv_store.h"
#include "moiety/request.h"

namespace moiety {

// A caller's answer to an output of a request with masks, as in Engine::AllowDraft.
struct Allowance {
  std::vector<TokenMask> masks;
  std::vector<TokenId> draft;
};

// The coordinator's state of one request. Its tokens are enough to rebuild everything else.
struct Sequence {
  RequestId id = 0;
  std::vector<TokenId> tokens;  // The prompt, then what has been generated.
  int prompt_len = 0;
  std::optional<SamplingParams> params;  // Unset: the request wants logits and generates nothing.
  std::vector<float> embeddings;         // A row for each prompt position, if given as prompt_embeds.
  // The next token's mask, and one for each token of the caller's draft. Empty until the caller sends them.
  std::optional<std::vector<TokenMask>> masks;
  bool draft_logits = false;
  int resumed = 0;           // Tokens after `prompt_len` that came with the request, and count as generated.
  TokenMask allowed_tokens;  // SamplingParams::allowed_token_ids, or empty.
  CacheScope scope;
  RequestId submission = 0;  // Equal for the requests of one Engine::Submit.

  // The replica and what the sequence holds in its cache, set while the sequence is running.
  std::optional<int> replica;
  SequenceCache cache;
  int computed = 0;  // Positions that are committed to the cache.
  int planned = 0;   // Positions that are committed or in flight, without those of a draft.

  bool cancelled = false;
  bool refuses_drafts = false;  // Set once a draft has given logits that are not finite.
  int furthest = 0;   // The most positions that were ever committed. A replay does not deliver them again.
  int abandoned = 0;  // How often its steps have been abandoned since `furthest` last grew.
  double arrival_seconds = 0;
  std::optional<PromptReport> report;  // Set from the sequence's first step on.

  // For the KvStore.
  std::vector<KvKey> page_keys;  // Of the leading pages, as far as they have been needed.
  std::int64_t store_time = 0;   // The time that its first page has there.
  bool is_restoring = false;     // The positions before `computed` are still on their way.
  int restores_left = 3;         // The restores that may fail before the store is no longer asked.

  int given_len() const { return prompt_len + resumed; }
  int new_tokens() const { return Count(tokens) - given_len(); }
  bool in_flight() const { return planned > computed; }
  bool awaits_mask() const { return masks && masks->empty(); }
  // Whether the caller gets an output for each position, and not only for the last.
  bool reports_positions() const { return !params || (params->prompt_logprobs && furthest < given_len()); }
  // Returns how many positions can be planned now. The last one samples, so it needs the mask.
  int unplanned() const { return is_restoring ? 0 : Count(tokens) - planned - (awaits_mask() ? 1 : 0); }
  int uncomputed() const { return Count(tokens) - computed; }
};

}  // namespace moiety
