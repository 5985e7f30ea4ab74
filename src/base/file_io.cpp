#include "base/file_io.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace moiety {

void MakeDirect(int fd) { fcntl(fd, F_SETFL, O_DIRECT); }

bool ReadAt(int fd, std::int64_t offset, std::span<std::byte> target, std::int64_t least) {
  for (std::int64_t done = 0; done < least;) {
    const ssize_t count = pread(fd, target.data() + done, target.size() - done, offset + done);
    if (count == 0) return false;
    CheckCall(count > 0 || errno == EINTR);
    done += std::max<ssize_t>(count, 0);
  }
  return true;
}

void WriteAt(int fd, std::int64_t offset, std::span<const std::byte> bytes) {
  for (std::int64_t done = 0; done < std::ssize(bytes);) {
    const ssize_t count = pwrite(fd, bytes.data() + done, bytes.size() - done, offset + done);
    CheckCall(count > 0 || errno == EINTR);
    done += std::max<ssize_t>(count, 0);
  }
}

void CheckCall(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

}  // namespace moiety
