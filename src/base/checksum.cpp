#include "base/checksum.h"

#include <xxhash.h>
// Where xxHash was built with this header, it redirects XXH3 to the processor's widest vectors.
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif

#include "base/mix.h"

namespace moiety {

// `before` is no XXH3 seed, since a seed costs a set-up for each call, and a row is short.
std::uint64_t Checksum(std::span<const std::byte> bytes, std::uint64_t before) {
  return Mix(before) ^ XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace moiety
