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
  const std::uint64_t checksum = XXH3_64bits(bytes.data(), bytes.size());
#ifdef __x86_64__
  // Debian's xxHash leaves the wide registers' upper halves in use, which halves the speed of later SSE code.
  if (__builtin_cpu_supports("avx")) asm volatile("vzeroupper");
#endif
  return Mix(before) ^ checksum;
}

}  // namespace moiety
