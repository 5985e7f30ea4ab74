#include "checkpoint/gguf_file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace moiety {
namespace {

// The types of values, in the order of their ids.
enum GgufType : std::uint32_t {
  kGgufU8,
  kGgufI8,
  kGgufU16,
  kGgufI16,
  kGgufU32,
  kGgufI32,
  kGgufF32,
  kGgufBool,
  kGgufText,
  kGgufArray,
  kGgufU64,
  kGgufI64,
  kGgufF64
};
// An item's bytes, by type. For text, those of its length.
constexpr std::array kGgufItemBytes = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

template <class T>
T Unaligned(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

GgufValue::Item DecodeItem(std::uint32_t type, const char* bytes) {
  switch (type) {
    case kGgufU8:
      return std::int64_t{Unaligned<std::uint8_t>(bytes)};
    case kGgufI8:
      return std::int64_t{Unaligned<std::int8_t>(bytes)};
    case kGgufU16:
      return std::int64_t{Unaligned<std::uint16_t>(bytes)};
    case kGgufI16:
      return std::int64_t{Unaligned<std::int16_t>(bytes)};
    case kGgufU32:
      return std::int64_t{Unaligned<std::uint32_t>(bytes)};
    case kGgufI32:
      return std::int64_t{Unaligned<std::int32_t>(bytes)};
    case kGgufF32:
      return double{Unaligned<float>(bytes)};
    case kGgufF64:
      return Unaligned<double>(bytes);
    case kGgufBool:
      return *bytes != 0;
    case kGgufText:
      return std::string_view(bytes + kGgufItemBytes[kGgufText], Unaligned<std::uint64_t>(bytes));
    default:
      if (type == kGgufU64 && Unaligned<std::int64_t>(bytes) < 0) return Unaligned<std::uint64_t>(bytes);
      return Unaligned<std::int64_t>(bytes);
  }
}

template <class T>
std::optional<T> SingleItem(const GgufValue& value) {
  std::optional<T> found;
  if (value.is_array()) return found;
  value.ForEach([&](const GgufValue::Item& item) {
    if (const T* held = std::get_if<T>(&item)) found = *held;
  });
  return found;
}

std::string PartSuffix(std::int64_t index, std::int64_t count) {
  return fmt::format("-{:05}-of-{:05}.gguf", index + 1, count);
}

}  // namespace

// A cursor in a file's header. It reads ahead in pieces, since a header does not give its own length.
class GgufHeaderParser {
 public:
  explicit GgufHeaderParser(const File& file) : file_(file) {}

  std::int64_t position() const { return position_; }

  [[noreturn]] void Reject(std::string_view problem) const {
    Fail<CheckpointError>("{} {}", file_.path().string(), problem);
  }

  void ReadMagicAndVersion() {
    const std::string_view magic = Take(4);
    if (magic == "vers") Reject("is a Git LFS pointer, not the weights; run git lfs pull");
    if (magic != "GGUF") Reject(fmt::format("is not a GGUF file: it starts with {}", Quoted(magic)));
    const auto version = Read<std::uint32_t>();
    if (version != 0 && version % (1 << 24) == 0)
      Reject("is big-endian, and moiety reads only little-endian GGUF files");
    if (version != 2 && version != 3)
      Reject(fmt::format("is of GGUF version {}, and moiety reads only versions 2 and 3", version));
  }

  // Reads the count of `what`, which belongs to the key or tensor `owner` if that is not empty.
  template <class T = std::uint64_t>
  std::int64_t ReadCount(std::string_view what, std::int64_t most, std::string_view owner = {}) {
    const T count = Read<T>();
    if (std::cmp_greater(count, most)) {
      Reject(fmt::format("is damaged: it gives {} as the {}{}, and the limit is {}", count, what,
                         owner.empty() ? "" : " of " + Quoted(owner), most));
    }
    return static_cast<std::int64_t>(count);
  }

  std::string ReadName() { return std::string(Take(ReadCount("length of a name", gguf_limits::kNameBytes))); }

  GgufValue ReadValue(std::string_view key) {
    GgufValue value;
    value.type_ = ReadCount<std::uint32_t>("type", kGgufF64, key);
    if (value.type_ == kGgufArray) {
      value.is_array_ = true;
      value.type_ = ReadCount<std::uint32_t>("type", kGgufF64, key);
      if (value.type_ == kGgufArray) Reject(fmt::format("has arrays within the array {}", Quoted(key)));
      value.size_ = ReadCount("number of items", gguf_limits::kArrayItems, key);
    }
    const std::int64_t start = position_;
    if (value.type_ != kGgufText) Take(value.size_ * kGgufItemBytes[value.type_]);
    for (std::int64_t i = 0; value.type_ == kGgufText && i < value.size_; ++i)
      Take(ReadCount("length of a string", gguf_limits::kHeaderBytes, key));
    value.bytes_.assign(header_, start, position_ - start);
    return value;
  }

  // Reads a tensor's description. Its offset is still from the start of the data.
  GgufFile::Entry ReadEntry(std::string_view name) {
    GgufFile::Entry entry;
    entry.shape.resize(ReadCount<std::uint32_t>("rank", gguf_limits::kRank, name));
    std::int64_t room = gguf_limits::kElements;
    for (std::int64_t& size : entry.shape) {
      size = ReadCount("length of an axis", room, name);
      room /= std::max<std::int64_t>(size, 1);
    }
    std::ranges::reverse(entry.shape);  // The file has the innermost axis first.
    entry.type = static_cast<int>(ReadCount<std::uint32_t>("type", std::numeric_limits<int>::max(), name));
    entry.offset = ReadCount("offset", std::int64_t{1} << 60, name);
    return entry;
  }

 private:
  static constexpr std::int64_t kPieceBytes = 256 << 10;

  // Returns the next bytes, which stay valid until the next call.
  std::string_view Take(std::int64_t bytes) {
    const std::int64_t end = position_ + bytes;
    if (const std::int64_t held = std::ssize(header_); end > held) {
      if (end > file_.size())
        Reject(fmt::format("is truncated: it ends within its header, after {} bytes", file_.size()));
      if (end > gguf_limits::kHeaderBytes)
        Reject(fmt::format("has a header above the limit of {}", FormatBytes(gguf_limits::kHeaderBytes)));
      header_.resize(std::min({end + kPieceBytes, file_.size(), gguf_limits::kHeaderBytes}));
      file_.Read(held, std::ssize(header_) - held, header_.data() + held);
    }
    return std::string_view(header_).substr(std::exchange(position_, end), bytes);
  }

  template <class T>
  T Read() {
    return Unaligned<T>(Take(sizeof(T)).data());
  }

  const File& file_;
  std::string header_;
  std::int64_t position_ = 0;
};

void GgufValue::ForEach(FunctionRef<void(const Item&)> visit) const {
  const char* at = bytes_.data();
  for (std::int64_t i = 0; i < size_; ++i) {
    visit(DecodeItem(type_, at));
    at += kGgufItemBytes[type_] + (type_ == kGgufText ? Unaligned<std::int64_t>(at) : 0);
  }
}

std::optional<std::int64_t> GgufValue::AsInteger() const { return SingleItem<std::int64_t>(*this); }
std::optional<std::string_view> GgufValue::AsText() const { return SingleItem<std::string_view>(*this); }

GgufFile::GgufFile(const std::filesystem::path& path) : file_(path) {
  GgufHeaderParser parser(file_);
  parser.ReadMagicAndVersion();
  const std::int64_t tensors = parser.ReadCount("number of tensors", gguf_limits::kTensors);
  const std::int64_t keys = parser.ReadCount("number of keys", gguf_limits::kKeys);
  for (std::int64_t i = 0; i < keys; ++i) {
    const std::string key = parser.ReadName();
    if (!metadata_.emplace(key, parser.ReadValue(key)).second)
      parser.Reject(fmt::format("has the key {} twice", Quoted(key)));
  }
  for (std::int64_t i = 0; i < tensors; ++i) {
    const std::string name = parser.ReadName();
    if (!entries_.emplace(name, parser.ReadEntry(name)).second)
      parser.Reject(fmt::format("has the tensor {} twice", Quoted(name)));
  }
  const std::int64_t alignment = ReadCount("general.alignment", gguf_limits::kAlignment, 32);
  if (!std::has_single_bit(static_cast<std::uint64_t>(alignment)))
    parser.Reject(fmt::format("has the general.alignment {}, which is not a power of two", alignment));
  for (auto& [name, entry] : entries_) {
    if (entry.offset % alignment != 0)
      parser.Reject(
          fmt::format("is damaged: the tensor {} is not aligned to {} bytes", Quoted(name), alignment));
    entry.offset += RoundUp(parser.position(), alignment);
  }
}

const GgufValue* GgufFile::Find(std::string_view key) const {
  const auto found = metadata_.find(key);
  return found == metadata_.end() ? nullptr : &found->second;
}

std::int64_t GgufFile::ReadCount(std::string_view key, std::int64_t most, std::int64_t fallback) const {
  const GgufValue* value = Find(key);
  const std::int64_t count = value == nullptr ? fallback : value->AsInteger().value_or(-1);
  if (count < 0 || count > most)
    Fail<CheckpointError>("{}: {} must be an integer from 0 to {}", file_.path().string(), key, most);
  return count;
}

GgufFile GgufFile::OpenPart(std::int64_t index) const {
  const std::string own = file_.path().string();
  const std::int64_t count = part_count();
  const std::string suffix = PartSuffix(part_index(), count);
  if (!own.ends_with(suffix)) {
    Fail<CheckpointError>("{} is part {} of {}, so its name must end in {} for the others to be found", own,
                          part_index() + 1, count, suffix);
  }
  const std::string name = own.substr(0, own.size() - suffix.size()) + PartSuffix(index, count);
  if (!HasEntry(name)) Fail<CheckpointError>("{} is missing: it is part {} of {}", name, index + 1, count);
  GgufFile part(name);
  if (part.part_index() != index || part.part_count() != count) {
    Fail<CheckpointError>("{} says that it is part {} of {}, unlike its name", name, part.part_index() + 1,
                          std::max<std::int64_t>(part.part_count(), 1));
  }
  return part;
}

GgufFile GgufFile::FirstPart(const std::filesystem::path& path) {
  GgufFile given(path);
  if (given.part_count() > 1 && given.part_index() > 0) return given.OpenPart(0);
  return given;
}

std::vector<GgufFile> GgufFile::OpenLaterParts() const {
  std::vector<GgufFile> parts;
  std::int64_t tensors = std::ssize(entries_);
  for (std::int64_t index = 1; index < part_count(); ++index) {
    GgufFile& part = parts.emplace_back(OpenPart(index));
    part.metadata_.clear();  // Only the first part's is used, and this bounds the memory of a set.
    tensors += std::ssize(part.entries_);
    if (tensors > gguf_limits::kTensors) {
      Fail<CheckpointError>("the parts of {} have more tensors than the limit of {}", file_.path().string(),
                            gguf_limits::kTensors);
    }
  }
  // A file that has been merged from parts keeps the keys, with a split.count of 0.
  if (parts.empty()) return parts;
  if (const std::int64_t wanted = ReadCount("split.tensors.count", gguf_limits::kTensors, tensors);
      wanted != tensors) {
    Fail<CheckpointError>("{}: split.tensors.count is {}, but the parts have {}: they are not of one model",
                          file_.path().string(), wanted, tensors);
  }
  return parts;
}

}  // namespace moiety
