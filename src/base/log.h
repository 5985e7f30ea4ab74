#pragma once

#include <string_view>

namespace moiety {

// Logging to standard error. MOIETY_LOG_LEVEL sets the lowest level shown: info, warning or off.
void LogInfo(std::string_view message);
void LogWarning(std::string_view message);

}  // namespace moiety
