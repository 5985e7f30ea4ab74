#pragma once

#include <cstdlib>
#include <string_view>

namespace moiety {

// Returns whether an environment variable is 0, which turns off a feature that is on by default.
inline bool IsTurnedOff(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "0";
}

}  // namespace moiety
