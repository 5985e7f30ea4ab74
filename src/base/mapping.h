#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace moiety {

// An owned mmap region. A page costs nothing until it is first touched, so worst cases are cheap to reserve.
class Mapping {
 public:
  enum class Access { kRead, kReadWrite };

  Mapping() = default;

  // Maps zeroed memory that is private to this process, on huge pages unless MOIETY_HUGE_PAGES=0.
  static Mapping Private(std::int64_t bytes);
  // Maps zeroed, private memory on small pages, for when only scattered parts of it are touched.
  static Mapping Sparse(std::int64_t bytes);
  static Mapping Shared(int fd, std::int64_t bytes, Access access);

  // Starts to read the file's pages that hold these bytes, and no others, without waiting for them.
  void Prefetch(std::int64_t offset, std::int64_t bytes) const;

  std::byte* data() const { return pages_.get(); }
  std::int64_t size() const { return pages_.get_deleter().bytes; }

 private:
  struct Unmap {
    std::int64_t bytes;
    void operator()(std::byte* pages) const;
  };

  Mapping(std::int64_t bytes, int protection, int flags, int fd);

  std::unique_ptr<std::byte, Unmap> pages_{nullptr, Unmap{0}};
};

}  // namespace moiety
