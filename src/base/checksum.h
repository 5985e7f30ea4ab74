#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace moiety {

// Returns a checksum of `bytes` that also depends on `before`, the checksum of the bytes that precede them.
// It detects accidental differences but not forgery, and is the same on every host.
std::uint64_t Checksum(std::span<const std::byte> bytes, std::uint64_t before = 0);

}  // namespace moiety
