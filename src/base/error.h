#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "moiety/error.h"

namespace moiety {

template <class Exception = Error, class... Args>
[[noreturn]] void Fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Exception(fmt::format(format, std::forward<Args>(args)...));
}

// The system's description of an `errno` value.
std::string SystemMessage(int error_number);

// "1.5 GiB".
std::string FormatBytes(std::int64_t bytes);

// Text from a file or a user, made safe for a one-line message: quoted, escaped and cut short.
std::string Quoted(std::string_view text);

}  // namespace moiety
