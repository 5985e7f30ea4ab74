#pragma once

#include <span>

#include "engine/coordinator/kv_store.h"

namespace moiety {

// Returns BLAKE2b of some bytes, keyed with the hash of what precedes them.
KvKey ChainedBytes(const KvKey& before, std::span<const std::byte> bytes);

template <class Values>
KvKey Chained(const KvKey& before, const Values& values) {
  return ChainedBytes(before, std::as_bytes(std::span(values)));
}

}  // namespace moiety
