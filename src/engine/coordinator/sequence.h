#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/arithmetic.h"
#include "engine/coordinator/page_pool.h"
#include "moiety/request.h"

namespace moiety {

// A request, as the coordinator keeps it. Its tokens are enough to rebuild everything else.
struct Sequence {
  RequestId id = 0;
  std::vector<TokenId> tokens;  // The prompt, then what has been generated.
  int prompt_len = 0;
  std::optional<SamplingParams> params;  // Unset: the request wants logits and generates nothing.
  std::vector<float> embeddings;         // A row for each position of the prompt, if it came that way.
  std::optional<TokenMask> allowed;      // For the next token. Empty while its caller owes that.

  // Set while a replica runs it.
  std::optional<int> replica;
  PageTable table;
  int computed = 0;  // Positions whose keys and values are committed.
  int planned = 0;   // Those, and the ones in steps that have not committed.

  bool cancelled = false;
  int furthest = 0;   // The most positions that were ever committed. A replay does not deliver them again.
  int abandoned = 0;  // The failures that have struck its steps since it got that far.
  double arrival_seconds = 0;
  std::optional<PromptReport> report;  // From its first step on.

  bool in_flight() const { return planned > computed; }
  bool awaits_mask() const { return allowed && allowed->empty(); }
  // Whether its caller gets something for each position, and not only for the last.
  bool reports_positions() const { return !params || (params->prompt_logprobs && furthest < prompt_len); }
  // The positions that can be planned now. The last one draws, so it needs the mask.
  int unplanned() const { return Count(tokens) - planned - (awaits_mask() ? 1 : 0); }
  int uncomputed() const { return Count(tokens) - computed; }
};

}  // namespace moiety
