#pragma once

#include <cstdint>
#include <random>
#include <string_view>

#include "base/mix.h"

namespace moiety {

// From the system's source of entropy. Never 0.
inline std::uint64_t RandomBits() {
  std::random_device device;
  return std::uniform_int_distribution<std::uint64_t>(1)(device);
}

// Tells apart what differs by accident. It is no defence against forgery.
constexpr std::uint64_t Digest(std::string_view bytes) {
  std::uint64_t digest = 0;
  for (const char byte : bytes) digest = Mix(digest + static_cast<unsigned char>(byte));
  return digest;
}

}  // namespace moiety
