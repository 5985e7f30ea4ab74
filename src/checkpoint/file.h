#pragma once

#include <cstdint>
#include <filesystem>

#include "base/file_descriptor.h"

namespace moiety {

// A file of a checkpoint. It is read and not mapped: a file that shrinks is then an error instead of a
// SIGBUS, and its pages do not count as the rank's memory. Every failure is a CheckpointError that names it.
class File {
 public:
  explicit File(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::int64_t size() const { return size_; }

  // Reads exactly `bytes` bytes, or throws. Thread-safe.
  void Read(std::int64_t offset, std::int64_t bytes, void* target) const;

 private:
  std::filesystem::path path_;
  FileDescriptor fd_;
  std::int64_t size_ = 0;
};

// Returns whether a directory entry exists at `path`. A broken link counts, so that opening it can say so.
bool HasEntry(const std::filesystem::path& path);

}  // namespace moiety
