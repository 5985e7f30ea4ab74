#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace moiety {

// An inclusive range of integers.
struct IntRange {
  int min;
  int max;
};

// A typed reader of a JSON object of settings. A null counts as absent. An absent key takes the fallback, and
// is an error if there is none. Every error names the file, the key and the value.
class ConfigReader {
 public:
  // A setting that stands for a key of another reader.
  struct Translated {
    using Value =
        std::variant<std::monostate, double, std::string, std::vector<double>, std::vector<std::string>>;

    std::string key;  // "a.b" is the key b of the object a.
    Value value;      // A number also serves as an integer, and as false or true.
    std::string origin;
  };

  explicit ConfigReader(const std::filesystem::path& path);
  // Wraps settings that have been read from the file at `path`.
  ConfigReader(std::shared_ptr<const nlohmann::json> object, const std::filesystem::path& path);

  // Returns a reader of `settings`, whose errors name their origins in this one, and show the values there.
  ConfigReader Translate(const std::vector<Translated>& settings) const;

  bool Has(std::string_view key) const { return Find(key) != nullptr; }
  std::vector<std::string> Keys() const;
  // Returns the first of several spellings of a key that is present, or the first if none is.
  std::string_view Spelling(std::initializer_list<std::string_view> keys) const;

  int Int(std::string_view key, IntRange range, std::optional<int> fallback = {}) const;
  // Reads a list or a single integer. An absent key gives an empty list.
  std::vector<int> Ints(std::string_view key, IntRange range) const;
  // Reads a list of 64-bit integers.
  std::vector<std::int64_t> LongInts(std::string_view key) const;
  // Reads a list or a single number, with false and true as 0 and 1. An absent key gives an empty list.
  std::vector<double> Numbers(std::string_view key) const;
  double Number(std::string_view key, std::optional<double> fallback = {}) const;
  double Positive(std::string_view key, std::optional<double> fallback = {}) const;
  bool Bool(std::string_view key, bool fallback) const;
  std::string String(std::string_view key) const;
  // Reads a list or a single string. An absent key gives an empty list.
  std::vector<std::string> Strings(std::string_view key) const;
  // Returns the one of `choices` that the value matches, in any letter case.
  std::string_view Choice(std::string_view key, const std::vector<std::string_view>& choices,
                          std::optional<std::string_view> fallback = {}) const;
  // Returns a reader of a nested object. An empty object counts as absent.
  std::optional<ConfigReader> Object(std::string_view key) const;

  // Throws "FILE: KEY is VALUE, but OBJECTION".
  [[noreturn]] void Reject(std::string_view key, std::string_view objection) const;

 private:
  struct Origins;

  const nlohmann::json* Find(std::string_view key) const;

  std::shared_ptr<const nlohmann::json> object_;
  // For errors.
  std::string file_;
  std::string prefix_;  // The path to a nested object.
  std::shared_ptr<const Origins> origins_;
};

}  // namespace moiety
