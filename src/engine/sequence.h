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
  int logits_delivered = 0;              // Positions, so that a replay does not deliver them again.

  // Set while a replica runs it.
  std::optional<int> replica;
  std::vector<std::int32_t> pages;
  int computed = 0;  // Positions whose keys and values are committed.

  bool in_flight = false;  // Part of a step that has not committed.
  bool cancelled = false;

  int uncomputed() const { return Count(tokens) - computed; }
};

}  // namespace moiety
