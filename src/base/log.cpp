#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>

namespace moiety {
namespace {

// Returns moiety's logger. It is kept out of spdlog's registry, which belongs to the host program.
spdlog::logger& Logger() {
  static spdlog::logger logger = [] {
    spdlog::logger made("moiety", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    // On a terminal, a progress bar may stand to the right of the cursor.
    made.set_pattern(isatty(STDERR_FILENO) != 0 ? "\033[K[moiety %l] %v" : "[moiety %l] %v");
    if (const char* level = std::getenv("MOIETY_LOG_LEVEL")) made.set_level(spdlog::level::from_str(level));
    return made;
  }();
  return logger;
}

}  // namespace

void LogInfo(std::string_view message) { Logger().info(message); }
void LogWarning(std::string_view message) { Logger().warn(message); }

}  // namespace moiety
