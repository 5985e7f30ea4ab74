#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

// JSON parsing for a checkpoint's files, with limits on size and depth.

namespace moiety {

inline constexpr std::int64_t kMaxJsonBytes = 100 << 20;
inline constexpr int kMaxJsonDepth = 64;

// Parses a JSON object as Python and text editors write it. A bare Infinity, -Infinity or NaN becomes
// {"__float__": "Infinity"}, which is how transformers spells it. Errors name `source`.
nlohmann::json ParseJsonObject(std::string_view text, const std::string& source);

// Parses a JSON file, which may be UTF-8, with or without a byte order mark, or UTF-16 with one.
nlohmann::json ReadJsonObject(const std::filesystem::path& path);

}  // namespace moiety
