#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "base/file_descriptor.h"
#include "base/mapping.h"

namespace moiety {

// A file of a checkpoint. Weights are read and not mapped: a file that shrinks is then an error instead of a
// SIGBUS, and its pages do not count as the rank's memory. Every failure is a CheckpointError that names it.
class File {
 public:
  explicit File(std::filesystem::path path);
  // Returns a stand-in for the file at `path`, for dummy weights. Read finds `pattern` in it, again and
  // again.
  static File Repeating(std::filesystem::path path, std::vector<std::uint8_t> pattern);

  const std::filesystem::path& path() const { return path_; }
  std::int64_t size() const { return size_; }
  // A digest of the file's inode, size and times as it was opened. Any write changes it, and so does a copy.
  std::uint64_t identity() const { return identity_; }

  // Reads exactly `bytes` bytes, or throws. Thread-safe.
  void Read(std::int64_t offset, std::int64_t bytes, void* target) const;
  // Reads around the page cache, up to the file's end. Everything must be aligned to kDirectAlignment.
  void ReadDirect(std::int64_t offset, std::span<std::byte> target) const;

  // Returns another handle of the open file, whatever its path leads to by now.
  File Duplicate() const;
  Mapping Map() const { return Mapping::Shared(fd_.get(), size_, Mapping::Access::kRead); }
  // Throws if the file has been written to since it was opened.
  void CheckUnchanged() const;

 private:
  File() = default;
  void ReadFrom(int fd, std::int64_t offset, std::span<std::byte> target, std::int64_t least) const;

  std::filesystem::path path_;
  FileDescriptor fd_;
  std::int64_t size_ = 0;
  std::int64_t modified_ns_ = 0;
  std::uint64_t identity_ = 0;
  std::vector<std::uint8_t> pattern_;
};

// A range of a file's bytes.
struct FileExtent {
  const File* file = nullptr;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;

  std::int64_t end() const { return offset + bytes; }
};

// Returns whether a directory entry exists at `path`. A broken link counts, so that opening it can say so.
bool HasEntry(const std::filesystem::path& path);

}  // namespace moiety
