#pragma once

#include <cstdint>
#include <random>

namespace moiety {

// From the system's source of entropy. Never 0.
inline std::uint64_t RandomBits() {
  std::random_device device;
  return std::uniform_int_distribution<std::uint64_t>(1)(device);
}

}  // namespace moiety
