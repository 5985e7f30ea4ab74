#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/arithmetic.h"
#include "moiety/request.h"

namespace moiety {

// A request, as the coordinator keeps it. Its tokens are enough to rebuild everything else.
struct Sequence {
  RequestId id = 0;
  std::vector<TokenId> tokens;  // The prompt, then what has been generated.
  int prompt_len = 0;
  std::optional<SamplingParams> params;  // Unset: the request wants logits and generates nothing.
  std::vector<float> embeddings;         // A row for each position of the prompt, if it came that way.

  // Set while a replica runs it.
  std::optional<int> replica;
  std::vector<std::int32_t> pages;
  int computed = 0;  // Positions whose keys and values are committed.
  int planned = 0;   // Those, and the ones in steps that have not committed.

  bool cancelled = false;
  int furthest = 0;   // The most positions that were ever committed. A replay does not deliver them again.
  int abandoned = 0;  // The failures that have struck its steps since it got that far.

  bool in_flight() const { return planned > computed; }
  int unplanned() const { return Count(tokens) - planned; }
  int uncomputed() const { return Count(tokens) - computed; }
};

}  // namespace moiety
