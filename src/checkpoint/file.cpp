#include "checkpoint/file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/checksum.h"
#include "base/error.h"
#include "base/file_io.h"

namespace moiety {
namespace {

std::int64_t ModifiedNs(const struct stat& info) {
  return info.st_mtim.tv_sec * 1'000'000'000 + info.st_mtim.tv_nsec;
}

}  // namespace

File::File(std::filesystem::path path)
    // O_NONBLOCK, so that a named pipe is refused and not waited for.
    : path_(std::move(path)), fd_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat info {};
  if (!fd_.valid() || fstat(fd_.get(), &info) != 0) {
    const int error = errno;
    if (error != ENOENT) Fail<CheckpointError>("cannot open {}: {}", path_.string(), SystemMessage(error));
    Fail<CheckpointError>("{} is {}", path_.string(),
                          HasEntry(path_) ? "a link to a missing file" : "missing");
  }
  if (!S_ISREG(info.st_mode)) Fail<CheckpointError>("{} is not a regular file", path_.string());
  size_ = info.st_size;
  modified_ns_ = ModifiedNs(info);
  const std::array<std::int64_t, 5> marks = {static_cast<std::int64_t>(info.st_ino), size_, modified_ns_,
                                             info.st_ctim.tv_sec, info.st_ctim.tv_nsec};
  identity_ = Checksum(std::as_bytes(std::span(marks)));
}

File File::Repeating(std::filesystem::path path, std::vector<std::uint8_t> pattern) {
  File file;
  file.path_ = std::move(path);
  file.pattern_ = std::move(pattern);
  return file;
}

File File::Duplicate() const {
  File copy;
  copy.path_ = path_;
  copy.fd_ = FileDescriptor(fcntl(fd_.get(), F_DUPFD_CLOEXEC, 0));
  if (!copy.fd_.valid()) Fail<CheckpointError>("cannot open {}: {}", path_.string(), SystemMessage(errno));
  copy.size_ = size_;
  copy.modified_ns_ = modified_ns_;
  copy.identity_ = identity_;
  return copy;
}

void File::CheckUnchanged() const {
  struct stat info {};
  if (fstat(fd_.get(), &info) != 0 || info.st_size != size_ || ModifiedNs(info) != modified_ns_)
    Fail<CheckpointError>("{} has changed while it was in use", path_.string());
}

void File::Read(std::int64_t offset, std::int64_t bytes, void* target) const {
  if (pattern_.empty())
    return ReadFrom(fd_.get(), offset, std::span(static_cast<std::byte*>(target), bytes), bytes);
  for (std::int64_t done = 0; done < bytes;) {
    const std::int64_t start = (offset + done) % std::ssize(pattern_);
    const std::int64_t count = std::min(bytes - done, std::ssize(pattern_) - start);
    std::copy_n(&pattern_[start], count, static_cast<std::uint8_t*>(target) + done);
    done += count;
  }
}

void File::ReadDirect(std::int64_t offset, std::span<std::byte> target) const {
  // A duplicate would share the flag with `fd_`.
  const FileDescriptor direct(open(fmt::format("/proc/self/fd/{}", fd_.get()).c_str(), O_RDONLY | O_CLOEXEC));
  if (direct.valid()) MakeDirect(direct.get());
  ReadFrom((direct.valid() ? direct : fd_).get(), offset, target,
           std::min(std::ssize(target), size_ - offset));
}

void File::ReadFrom(int fd, std::int64_t offset, std::span<std::byte> target, std::int64_t least) const {
  try {
    if (!ReadAt(fd, offset, target, least))
      Fail<CheckpointError>("{} is truncated: it ends before byte {}", path_.string(), offset + least);
  } catch (const std::system_error& error) {
    Fail<CheckpointError>("cannot read {}: {}", path_.string(), error.what());
  }
}

bool HasEntry(const std::filesystem::path& path) {
  std::error_code ignored;
  return exists(symlink_status(path, ignored));
}

}  // namespace moiety
