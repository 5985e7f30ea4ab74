#pragma once

#include <cstdint>
#include <random>
#include <string_view>

namespace moiety {

// From the system's source of entropy. Never 0.
inline std::uint64_t RandomBits() {
  std::random_device device;
  return std::uniform_int_distribution<std::uint64_t>(1)(device);
}

// SplitMix64's output function: random bits with no state, and so the same on every rank and in every run.
constexpr std::uint64_t Mix(std::uint64_t value) {
  value += 0x9E3779B97F4A7C15;
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

// Tells apart what differs by accident. It is no defence against forgery.
constexpr std::uint64_t Digest(std::string_view bytes) {
  std::uint64_t digest = 0;
  for (const char byte : bytes) digest = Mix(digest + static_cast<unsigned char>(byte));
  return digest;
}

}  // namespace moiety
