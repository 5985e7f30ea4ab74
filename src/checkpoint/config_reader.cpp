#include "checkpoint/config_reader.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "checkpoint/json.h"

namespace moiety {
namespace {

using nlohmann::json;

// Also accepts whole numbers that are written as floats, such as 4096.0.
bool IsIntIn(const json& value, IntRange range) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number == std::floor(number) && number >= range.min && number <= range.max;
}

std::string Show(const json& value) {
  if (value.is_string()) return Quoted(value.get_ref<const std::string&>());
  const bool non_finite = value.is_object() && value.contains("__float__");
  constexpr std::size_t kLongest = 80;
  const std::string text = (non_finite ? value["__float__"] : value)
                               .dump(-1, ' ', /*ensure_ascii=*/true, json::error_handler_t::replace);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

}  // namespace

// Where a translated reader's settings came from.
struct ConfigReader::Origins {
  // Puts the origins in the place of the keys that `text` mentions.
  std::string Reword(std::string_view text) const {
    std::string reworded;
    while (!text.empty()) {
      const std::size_t length = text.find_first_not_of("abcdefghijklmnopqrstuvwxyz_");
      const std::string word(text.substr(0, std::max<std::size_t>(length, 1)));
      reworded += keys.contains(word) ? keys.at(word) : word;
      text.remove_prefix(word.size());
    }
    return reworded;
  }

  ConfigReader source;
  std::map<std::string, std::string> keys;
};

ConfigReader::ConfigReader(const std::filesystem::path& path)
    : ConfigReader(std::make_shared<json>(ReadJsonObject(path)), path) {}

ConfigReader::ConfigReader(std::shared_ptr<const json> object, const std::filesystem::path& path)
    : object_(std::move(object)), file_(path.string()) {}

ConfigReader ConfigReader::Translate(const std::vector<Translated>& settings) const {
  Origins origins{*this};
  json root = json::object();
  for (const auto& [key, value, origin] : settings) {
    origins.keys[key] = origin;
    if (holds_alternative<std::monostate>(value)) continue;
    json* place = &root;
    for (std::size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
      end = key.find('.', start);
      place = &(*place)[key.substr(start, end - start)];
    }
    std::visit(
        [&]<class T>(const T& held) {
          if constexpr (!std::is_same_v<T, std::monostate>) *place = held;
        },
        value);
  }
  ConfigReader reader(std::make_shared<json>(std::move(root)), file_);
  reader.origins_ = std::make_shared<Origins>(std::move(origins));
  return reader;
}

const json* ConfigReader::Find(std::string_view key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

void ConfigReader::Reject(std::string_view key, std::string_view objection) const {
  const std::string path = prefix_ + std::string(key);
  if (origins_ && origins_->keys.contains(path))
    origins_->source.Reject(origins_->keys.at(path), origins_->Reword(objection));
  const json* value = Find(key);
  Fail<CheckpointError>("{}: {} is {}, but {}", file_, path, value == nullptr ? "missing" : Show(*value),
                        objection);
}

std::string_view ConfigReader::Spelling(std::initializer_list<std::string_view> keys) const {
  const auto* found = std::ranges::find_if(keys, [&](std::string_view key) { return Has(key); });
  return found == keys.end() ? *keys.begin() : *found;
}

int ConfigReader::Int(std::string_view key, IntRange range, std::optional<int> fallback) const {
  const json* value = Find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !IsIntIn(*value, range)) {
    Reject(key, fmt::format("it must be an integer from {} to {}", range.min, range.max));
  }
  return value->get<int>();
}

std::vector<int> ConfigReader::Ints(std::string_view key, IntRange range) const {
  const json* value = Find(key);
  if (value == nullptr) return {};
  if (!value->is_array()) return {Int(key, range)};
  if (!std::ranges::all_of(*value, [&](const json& item) { return IsIntIn(item, range); })) {
    Reject(key, fmt::format("it must hold integers from {} to {}", range.min, range.max));
  }
  return value->get<std::vector<int>>();
}

std::vector<std::int64_t> ConfigReader::LongInts(std::string_view key) const {
  const json* value = Find(key);
  if (value == nullptr || !value->is_array() || !std::ranges::all_of(*value, &json::is_number_integer))
    Reject(key, "it must be a list of integers");
  return value->get<std::vector<std::int64_t>>();
}

std::vector<double> ConfigReader::Numbers(std::string_view key) const {
  std::vector<double> numbers;
  const json* value = Find(key);
  if (value == nullptr) return numbers;
  for (const json& item : *value) {  // A single value is a range of itself.
    if (!item.is_number() && !item.is_boolean()) Reject(key, "it must be a finite number, or a list of them");
    numbers.push_back(item.is_number() ? item.get<double>() : item.get<bool>());
  }
  return numbers;
}

double ConfigReader::Number(std::string_view key, std::optional<double> fallback) const {
  const json* value = Find(key);
  if (value == nullptr && fallback) return *fallback;
  constexpr double kLargest = 1e30;  // Every such setting ends up in fp32.
  if (value == nullptr || !value->is_number() || std::abs(value->get<double>()) > kLargest) {
    Reject(key, "it must be a finite number");
  }
  return value->get<double>();
}

double ConfigReader::Positive(std::string_view key, std::optional<double> fallback) const {
  const double number = Number(key, fallback);
  if (number <= 0) Reject(key, "it must be positive");
  return number;
}

bool ConfigReader::Bool(std::string_view key, bool fallback) const {
  const json* value = Find(key);
  if (value == nullptr) return fallback;
  if (IsIntIn(*value, {0, 1})) return value->get<int>() == 1;
  if (!value->is_boolean()) Reject(key, "it must be true or false");
  return value->get<bool>();
}

std::string ConfigReader::String(std::string_view key) const {
  const json* value = Find(key);
  if (value == nullptr || !value->is_string()) Reject(key, "it must be a string");
  return value->get<std::string>();
}

std::vector<std::string> ConfigReader::Strings(std::string_view key) const {
  const json* value = Find(key);
  if (value == nullptr) return {};
  if (!value->is_array()) return {String(key)};
  if (!std::ranges::all_of(*value, &json::is_string)) Reject(key, "it must hold strings");
  return value->get<std::vector<std::string>>();
}

std::vector<std::string> ConfigReader::Keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_->items()) keys.push_back(item.key());
  return keys;
}

std::string_view ConfigReader::Choice(std::string_view key, const std::vector<std::string_view>& choices,
                                      std::optional<std::string_view> fallback) const {
  if (!Has(key) && fallback) return *fallback;
  std::string text = Has(key) ? String(key) : "";
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  const auto found = std::ranges::find(choices, text);
  if (found == choices.end()) Reject(key, fmt::format("moiety supports only {}", fmt::join(choices, ", ")));
  return *found;
}

std::optional<ConfigReader> ConfigReader::Object(std::string_view key) const {
  const json* value = Find(key);
  if (value == nullptr || value->empty()) return std::nullopt;
  if (!value->is_object()) Reject(key, "it must be an object");
  ConfigReader nested = *this;
  nested.object_ = {object_, value};
  nested.prefix_ += fmt::format("{}.", key);
  return nested;
}

}  // namespace moiety
