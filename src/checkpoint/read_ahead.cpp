#include "checkpoint/read_ahead.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/arithmetic.h"
#include "base/file_io.h"

namespace moiety {
namespace {

// Large enough for a disk's full speed, and small enough that several threads share one expert.
constexpr std::int64_t kMostBytesPerRead = 2 << 20;

}  // namespace

ReadAhead::ReadAhead(std::vector<FileExtent> extents) {
  std::ranges::sort(extents, [](const FileExtent& a, const FileExtent& b) {
    return a.file != b.file ? std::less()(a.file, b.file) : a.offset < b.offset;
  });
  for (const FileExtent& extent : extents) {
    const std::int64_t first = extent.offset / kDirectAlignment * kDirectAlignment;
    // Dummy tensors have no file and no places of their own, so they are only counted.
    if (extents_.empty() || extent.file == nullptr || extents_.back().file != extent.file ||
        extents_.back().end() < first)
      extents_.push_back({extent.file, first, 0});
    FileExtent& joined = extents_.back();
    joined.bytes = std::max(joined.bytes, RoundUp(extent.end(), kDirectAlignment) - joined.offset);
  }
}

std::int64_t ReadAhead::bytes() const {
  std::int64_t bytes = 0;
  for (const FileExtent& extent : extents_) bytes += extent.bytes;
  return bytes;
}

std::vector<std::future<void>> ReadAhead::Start(IoQueue& disk, std::shared_ptr<const Mapping> buffer) {
  buffer_ = std::move(buffer);
  std::vector<std::future<void>> reads;
  std::byte* next = buffer_->data();
  for (const FileExtent& extent : extents_) {
    for (std::int64_t offset = extent.offset; offset < extent.end(); offset += kMostBytesPerRead) {
      const std::span target(next, std::min(kMostBytesPerRead, extent.end() - offset));
      reads.push_back(disk.Submit(
          [file = extent.file, offset, target, owner = buffer_] { file->ReadDirect(offset, target); }));
      next += target.size();
    }
  }
  return reads;
}

const std::byte* ReadAhead::Find(const FileExtent& extent) const {
  const std::byte* held_bytes = buffer_->data();
  for (const FileExtent& held : extents_) {
    if (held.file == extent.file && held.offset <= extent.offset &&
        extent.end() <= std::min(held.end(), held.file->size()))
      return held_bytes + (extent.offset - held.offset);
    held_bytes += held.bytes;
  }
  return nullptr;
}

void ReadAhead::CheckUnchanged() const {
  for (const FileExtent& extent : extents_) extent.file->CheckUnchanged();
}

}  // namespace moiety
