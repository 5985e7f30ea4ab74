#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <vector>

#include "base/io_queue.h"
#include "base/mapping.h"
#include "checkpoint/file.h"

namespace moiety {

// Extents of a checkpoint's files, read into a buffer in the background. The reads bypass the page cache,
// which would otherwise fill with weights that the rank holds already, at the cost of all other memory.
class ReadAhead {
 public:
  // Aligns and joins the extents.
  explicit ReadAhead(std::vector<FileExtent> extents);

  std::int64_t bytes() const;

  // Starts the reads, and returns their futures. The files must outlive them.
  std::vector<std::future<void>> Start(IoQueue& disk, std::shared_ptr<const Mapping> buffer);
  // Returns an extent's bytes, once the reads are done, or null if the buffer lacks some of them.
  const std::byte* Find(const FileExtent& extent) const;
  // Throws if one of the files has been written to since it was opened.
  void CheckUnchanged() const;

 private:
  std::vector<FileExtent> extents_;  // In the buffer, they follow each other.
  std::shared_ptr<const Mapping> buffer_;
};

}  // namespace moiety
