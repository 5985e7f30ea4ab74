#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "moiety/error.h"

// Throwing errors, and formatting the parts of their messages.

namespace moiety {

template <class Exception = Error, class... Args>
[[noreturn]] void Fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Exception(fmt::format(format, std::forward<Args>(args)...));
}

// Returns the system's description of an `errno` value.
std::string SystemMessage(int error_number);

// Formats a size for people to read, such as "1.5 GiB".
std::string FormatBytes(std::int64_t bytes);

// Makes text from a file or a user safe for a one-line message: quoted, escaped and truncated.
std::string Quoted(std::string_view text);

}  // namespace moiety
