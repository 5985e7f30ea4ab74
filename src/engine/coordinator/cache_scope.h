#pragma once

#include <compare>
#include <cstdint>

#include "engine/coordinator/kv_store.h"

namespace moiety {

// The requests that may share cached prefixes and draft from each other's replies: those of equal scope.
struct CacheScope {
  KvKey salt{};              // The hash of Request::cache_salt, or zeros for none.
  std::uint64_t resets = 0;  // The calls of Engine::ResetPrefixCache before the request.

  auto operator<=>(const CacheScope&) const = default;  // NOLINT: clang-tidy 14 misreads it
};

}  // namespace moiety
