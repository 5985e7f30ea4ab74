#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/function_ref.h"
#include "checkpoint/file.h"

// The GGUF container, versions 2 and 3: a header of keys and tensor descriptions, then the tensors' data.

namespace moiety {

// The limits on one file. They bound the time and memory that a damaged header can take, and are far above
// what published models need. Arrays do not nest.
namespace gguf_limits {
inline constexpr std::int64_t kHeaderBytes = 256 << 20;  // Which also bounds a string.
inline constexpr std::int64_t kKeys = 1 << 16;
inline constexpr std::int64_t kTensors = 1 << 16;
inline constexpr std::int64_t kNameBytes = 1024;  // Of a key or a tensor.
inline constexpr std::int64_t kArrayItems = 1 << 24;
inline constexpr std::int64_t kRank = 4;
inline constexpr std::int64_t kElements = std::int64_t{1} << 48;  // Of a tensor.
inline constexpr std::int64_t kAlignment = 1 << 24;
inline constexpr std::int64_t kParts = 4096;
}  // namespace gguf_limits

// The value of a key: one item, or an array of items of one type. It keeps the file's bytes and decodes them
// on demand, so that a vocabulary costs one allocation.
class GgufValue {
 public:
  // An integer is a std::uint64_t only if it does not fit a std::int64_t.
  using Item = std::variant<bool, std::int64_t, std::uint64_t, double, std::string_view>;

  bool is_array() const { return is_array_; }
  std::int64_t size() const { return size_; }
  void ForEach(FunctionRef<void(const Item&)> visit) const;

  // Each returns the value if it is a single one of that kind.
  std::optional<std::int64_t> AsInteger() const;
  std::optional<std::string_view> AsText() const;

 private:
  friend class GgufHeaderParser;

  std::uint32_t type_ = 0;
  bool is_array_ = false;
  std::int64_t size_ = 1;
  std::string bytes_;
};

// One GGUF file. The constructor reads and checks the header, and none of the data.
class GgufFile {
 public:
  // One tensor's description.
  struct Entry {
    std::vector<std::int64_t> shape;  // The outermost axis first, which is the reverse of the file's order.
    int type = 0;                     // ggml's id. A tensor that is never read may have any.
    std::int64_t offset = 0;          // From the start of the file.
  };
  using Metadata = std::map<std::string, GgufValue, std::less<>>;

  explicit GgufFile(const std::filesystem::path& path);
  // Opens the file that has a model's metadata: this one, or the first part if it is a later one.
  static GgufFile FirstPart(const std::filesystem::path& path);
  // Opens the other parts of the model whose first part this is, and checks that they belong together.
  std::vector<GgufFile> OpenLaterParts() const;

  const File& file() const { return file_; }
  const Metadata& metadata() const { return metadata_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  // Returns a key's value, or null.
  const GgufValue* Find(std::string_view key) const;

 private:
  // Returns an integer of the container's own, which must be from 0 to `most`.
  std::int64_t ReadCount(std::string_view key, std::int64_t most, std::int64_t fallback) const;
  std::int64_t part_index() const { return ReadCount("split.no", gguf_limits::kParts - 1, 0); }
  std::int64_t part_count() const { return ReadCount("split.count", gguf_limits::kParts, 0); }
  GgufFile OpenPart(std::int64_t index) const;

  File file_;
  Metadata metadata_;
  std::map<std::string, Entry> entries_;
};

}  // namespace moiety
