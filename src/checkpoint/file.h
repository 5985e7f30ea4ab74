#pragma once

#include <cstdint>
#include <filesystem>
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

  // Reads exactly `bytes` bytes, or throws. Thread-safe.
  void Read(std::int64_t offset, std::int64_t bytes, void* target) const;

  // Returns another handle of the open file, whatever its path leads to by now.
  File Duplicate() const;
  Mapping Map() const { return Mapping::Shared(fd_.get(), size_, Mapping::Access::kRead); }
  // Throws if the file has been written to since it was opened.
  void CheckUnchanged() const;

 private:
  File() = default;

  std::filesystem::path path_;
  FileDescriptor fd_;
  std::int64_t size_ = 0;
  std::int64_t modified_ns_ = 0;
  std::vector<std::uint8_t> pattern_;
};

// Returns whether a directory entry exists at `path`. A broken link counts, so that opening it can say so.
bool HasEntry(const std::filesystem::path& path);

}  // namespace moiety
