#include "base/error.h"

#include <array>
#include <system_error>

namespace moiety {

std::string SystemMessage(int error_number) { return std::generic_category().message(error_number); }

std::string FormatBytes(std::int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} bytes", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.1f} {}", value, kUnits[unit]);
}

std::string Quoted(std::string_view text) {
  constexpr std::size_t kLongest = 160;
  std::string quoted = "'";
  for (const char c : text.substr(0, kLongest)) {
    const auto code = static_cast<unsigned char>(c);
    quoted += code >= ' ' && code <= '~' ? std::string(1, c) : fmt::format("\\x{:02x}", code);
  }
  return quoted + (text.size() > kLongest ? "...'" : "'");
}

}  // namespace moiety
