#pragma once

#include <fmt/format.h>

#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "base/error.h"

// Checks of a caller's arguments. Each throws an InvalidArgumentError that names the argument and its value.

namespace moiety {

template <class T>
void Require(bool holds, std::string_view name, const T& value, std::string_view rule) {
  if (!holds) Fail<InvalidArgumentError>("{} is {}, but it must be {}", name, value, rule);
}

// Requires min <= value <= max, which a NaN fails.
template <class T>
void RequireRange(std::string_view name, T value, std::type_identity_t<T> min, std::type_identity_t<T> max) {
  if (!(value >= min && value <= max)) Require(false, name, value, fmt::format("from {} to {}", min, max));
}

// Returns the value that `choices` gives for `word`. The error for an unknown word lists the choices.
template <class T>
T ParseChoice(std::string_view name, std::string_view word,
              std::initializer_list<std::pair<std::string_view, T>> choices) {
  std::string words;
  for (const auto& [choice, meaning] : choices) {
    if (choice == word) return meaning;
    words += fmt::format("{}{}", words.empty() ? "" : " or ", choice);
  }
  Fail<InvalidArgumentError>("{} is {}, but it must be {}", name, Quoted(word), words);
}

}  // namespace moiety
