#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// Reads and writes at an offset of a file. They throw std::system_error.

namespace moiety {

// What the offsets, sizes and addresses of direct reads and writes must be multiples of.
inline constexpr std::int64_t kDirectAlignment = 4096;

// Has a descriptor's reads and writes bypass the page cache, if the file system allows it.
void MakeDirect(int fd);

// Reads at least `least` bytes, and at most all of `target`. Returns false if the file ends sooner.
[[nodiscard]] bool ReadAt(int fd, std::int64_t offset, std::span<std::byte> target, std::int64_t least);
[[nodiscard]] inline bool ReadAt(int fd, std::int64_t offset, std::span<std::byte> target) {
  return ReadAt(fd, offset, target, std::ssize(target));
}

void WriteAt(int fd, std::int64_t offset, std::span<const std::byte> bytes);

// Throws the error in `errno` unless a system call has succeeded.
void CheckCall(bool succeeded);

}  // namespace moiety
