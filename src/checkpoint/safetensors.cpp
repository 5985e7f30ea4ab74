#include "checkpoint/safetensors.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/error.h"
#include "checkpoint/json.h"

namespace moiety {
namespace {

using nlohmann::json;

constexpr std::int64_t kLengthBytes = 8;

std::string ReadHeader(const File& file) {
  const std::string name = file.path().string();
  char start[kLengthBytes];
  file.Read(0, kLengthBytes, start);
  if (std::string_view(start, kLengthBytes) == "version ") {
    Fail<CheckpointError>("{} is a Git LFS pointer, not the weights; run git lfs pull", name);
  }
  std::uint64_t length = 0;
  std::memcpy(&length, start, kLengthBytes);
  if (length > kMaxJsonBytes) {
    Fail<CheckpointError>("{} is not a safetensors file: it gives its header {} bytes, and the limit is {}",
                          name, length, FormatBytes(kMaxJsonBytes));
  }
  std::string header(length, '\0');
  file.Read(kLengthBytes, static_cast<std::int64_t>(length), header.data());
  return header;
}

std::optional<Shape> ReadSizes(const json& description, const char* key) {
  const auto sizes = description.find(key);
  const auto is_size = [](const json& size) {
    return size.is_number_unsigned() && size.get<std::uint64_t>() < std::uint64_t{1} << 60;
  };
  if (sizes == description.end() || !sizes->is_array() || !std::ranges::all_of(*sizes, is_size))
    return std::nullopt;
  return sizes->get<Shape>();
}

std::optional<SafetensorsFile::Entry> ReadEntry(const json& description, std::int64_t data_start) {
  const auto dtype = description.find("dtype");
  const std::optional<Shape> shape = ReadSizes(description, "shape");
  const Shape range = ReadSizes(description, "data_offsets").value_or(Shape{});
  if (dtype == description.end() || !dtype->is_string() || !shape || range.size() != 2 ||
      range[0] > range[1]) {
    return std::nullopt;
  }
  return SafetensorsFile::Entry{dtype->get<std::string>(), *shape, data_start + range[0],
                                range[1] - range[0]};
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : file_(path) {
  const std::string text = ReadHeader(file_);
  const json header = ParseJsonObject(text, "the header of " + path.string());
  std::int64_t end = 0;
  for (const auto& [name, description] : header.items()) {
    if (name == "__metadata__") continue;
    const std::optional<Entry> entry = ReadEntry(description, kLengthBytes + std::ssize(text));
    if (!entry)
      Fail<CheckpointError>("{}: the header's entry for {} is malformed", path.string(), Quoted(name));
    end = std::max(end, entry->offset + entry->bytes);
    entries_.emplace(name, *entry);
  }
  if (end > file_.size()) {
    Fail<CheckpointError>("{} is truncated: it has {} bytes, and its tensors need {}", path.string(),
                          file_.size(), end);
  }
}

}  // namespace moiety
