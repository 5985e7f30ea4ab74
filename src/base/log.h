#pragma once

#include <string_view>

namespace moiety {

// Lines go to standard error. MOIETY_LOG_LEVEL picks the least level shown: info, warning or off.
void LogInfo(std::string_view message);
void LogWarning(std::string_view message);

}  // namespace moiety
