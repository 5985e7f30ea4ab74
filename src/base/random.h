#pragma once

#include <cstdint>
#include <random>
#include <string_view>

#include "base/mix.h"

// Random identifiers, and a hash of bytes.

namespace moiety {

// Returns 64 bits from the system's source of entropy, never 0.
inline std::uint64_t RandomBits() {
  std::random_device device;
  return std::uniform_int_distribution<std::uint64_t>(1)(device);
}

// Returns a non-cryptographic hash, which detects accidental differences but not forgery.
constexpr std::uint64_t Digest(std::string_view bytes) {
  std::uint64_t digest = 0;
  for (const char byte : bytes) digest = Mix(digest + static_cast<unsigned char>(byte));
  return digest;
}

}  // namespace moiety
