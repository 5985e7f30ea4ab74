#include "checkpoint/json.h"

#include <iconv.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/file.h"

namespace moiety {
namespace {

std::string_view NonFiniteAtStart(std::string_view text) {
  for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
    if (text.starts_with(word)) return word;
  }
  return {};
}

// Rewrites bare Infinity and NaN. Also bounds the nesting, since copying and printing a JSON value recurse.
std::string ToStandardJson(std::string_view text, const std::string& source) {
  std::string standard;
  standard.reserve(text.size());
  bool in_string = false;
  int depth = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string) {
      if (c == '\\' && i + 1 < text.size()) standard += text[i++];
      in_string = c != '"';
    } else if (const std::string_view word = NonFiniteAtStart(text.substr(i)); !word.empty()) {
      standard += fmt::format(R"({{"__float__":"{}"}})", word);
      i += word.size() - 1;
      continue;
    } else {
      in_string = c == '"';
      depth += c == '{' || c == '[' ? 1 : c == '}' || c == ']' ? -1 : 0;
      if (depth > kMaxJsonDepth)
        Fail<CheckpointError>("{} nests deeper than {} levels", source, kMaxJsonDepth);
    }
    standard += text[i];
  }
  return standard;
}

std::string FromUtf16(std::string text, const std::string& source) {
  std::string utf8(2 * text.size(), '\0');
  char* in = text.data();
  char* out = utf8.data();
  std::size_t in_left = text.size();
  std::size_t out_left = utf8.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) != -1) {
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
  }
  if (in_left > 0) Fail<CheckpointError>("{} cannot be read as UTF-16; save it as UTF-8", source);
  utf8.resize(utf8.size() - out_left);
  return utf8;
}

}  // namespace

nlohmann::json ParseJsonObject(std::string_view text, const std::string& source) {
  nlohmann::json value;
  try {
    value = nlohmann::json::parse(ToStandardJson(text, source));
  } catch (const nlohmann::json::exception& error) {
    // Drops the library's error code in front, and the raw bytes that it quotes.
    std::string_view reason = error.what();
    reason = reason.substr(0, reason.find("; last read")).substr(reason.find("] ") + 2);
    Fail<CheckpointError>("{} is not valid JSON: {}", source, reason.substr(0, 200));
  }
  if (!value.is_object())
    Fail<CheckpointError>("{} must hold a JSON object, not {}", source, value.type_name());
  return value;
}

nlohmann::json ReadJsonObject(const std::filesystem::path& path) {
  const File file(path);
  if (file.size() > kMaxJsonBytes) {
    Fail<CheckpointError>("{} has {}; the limit is {}", path.string(), FormatBytes(file.size()),
                          FormatBytes(kMaxJsonBytes));
  }
  std::string text(file.size(), '\0');
  file.Read(0, file.size(), text.data());
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) text = FromUtf16(text, path.string());
  return ParseJsonObject(text, path.string());
}

}  // namespace moiety
