#include "base/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "base/environment.h"
#include "base/error.h"

namespace moiety {

Mapping::Mapping(std::int64_t bytes, int protection, int flags, int fd) {
  if (bytes == 0) return;
  void* pages = mmap(nullptr, bytes, protection, flags | MAP_NORESERVE, fd, 0);
  if (pages == MAP_FAILED) {
    const int error = errno;
    Fail<OutOfMemoryError>("cannot reserve {} of memory: {}", FormatBytes(bytes), SystemMessage(error));
  }
  madvise(pages, bytes, MADV_DONTDUMP);  // A core file would take hours.
  pages_ = {static_cast<std::byte*>(pages), Unmap{bytes}};
}

Mapping Mapping::Private(std::int64_t bytes) {
  Mapping mapping(bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  if (bytes > 0 && !IsTurnedOff("MOIETY_HUGE_PAGES")) {
    madvise(mapping.data(), bytes, MADV_HUGEPAGE);  // Only a hint: small pages work too.
  }
  return mapping;
}

Mapping Mapping::Sparse(std::int64_t bytes) {
  Mapping mapping(bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  if (bytes > 0) madvise(mapping.data(), bytes, MADV_NOHUGEPAGE);
  return mapping;
}

Mapping Mapping::Shared(int fd, std::int64_t bytes, Access access) {
  return {bytes, access == Access::kRead ? PROT_READ : PROT_READ | PROT_WRITE, MAP_SHARED, fd};
}

void Mapping::Prefetch(std::int64_t offset, std::int64_t bytes) const {
  const std::int64_t within_page = offset % getpagesize();
  madvise(data() + offset - within_page, within_page + bytes, MADV_WILLNEED);
}

void Mapping::Unmap::operator()(std::byte* pages) const { munmap(pages, bytes); }

}  // namespace moiety
