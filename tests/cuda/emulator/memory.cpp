#include "memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>

#include "base/arithmetic.h"
#include "threads.h"

namespace emulator {
namespace {

constexpr std::size_t kHeapBytes = std::size_t{64} << 30;
constexpr std::size_t kPageBytes = 4096;
// The size of the guard on each side of an allocation. It is also the alignment, as on a GPU.
constexpr std::size_t kGuardBytes = 256;
// The byte that fills guards. It differs from kPoison, since a kernel that overran and computed with a NaN
// would write the same bits back.
constexpr std::byte kGuard{0x7B};

}  // namespace

Memory::Memory()
    : heap_(static_cast<std::byte*>(
          mmap(nullptr, kHeapBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))),
      top_(heap_) {
  madvise(heap_, kHeapBytes, MADV_HUGEPAGE);  // Few pages make Protect quick.
}

void Memory::Protect(bool open) {
  if ((open ? accesses_++ : --accesses_) != 0) return;
  mprotect(heap_, kHeapBytes, open ? PROT_READ | PROT_WRITE : PROT_NONE);
  for (const auto& [address, shared] : shared_)
    mprotect(address, shared.bytes, open ? shared.protection : PROT_NONE);
}

std::byte* Memory::Allocate(std::size_t bytes) {
  const std::size_t span = moiety::RoundUp(bytes, kGuardBytes) + 2 * kGuardBytes;
  if (bytes > free_bytes() || top_ + span > heap_ + kHeapBytes) return nullptr;
  const Access access(*this);
  std::byte* address = top_ + kGuardBytes;
  std::fill_n(top_, kGuardBytes, kGuard);
  std::fill_n(std::fill_n(address, bytes, kPoison), kGuardBytes, kGuard);
  ASAN_POISON_MEMORY_REGION(top_, span);
  ASAN_UNPOISON_MEMORY_REGION(address, bytes);
  top_ += span;
  used_ += sizes_[address] = bytes;
  return address;
}

void Memory::Free(std::byte* address) {
  const auto found = sizes_.find(address);
  if (found == sizes_.end()) Fault("memory is freed that was not allocated");
  const std::size_t bytes = found->second;
  sizes_.erase(found);
  used_ -= bytes;
  const Access access(*this);
  for (std::byte* guard : {address - kGuardBytes, address + bytes}) {
    ASAN_UNPOISON_MEMORY_REGION(guard, kGuardBytes);
    if (std::count(guard, guard + kGuardBytes, kGuard) != kGuardBytes) Fault("a buffer has been overrun");
  }
  ASAN_POISON_MEMORY_REGION(address - kGuardBytes, bytes + 2 * kGuardBytes);
  const std::size_t first = moiety::RoundUp<std::size_t>(address - heap_, kPageBytes);
  const std::size_t end = (address + bytes - heap_) / kPageBytes * kPageBytes;
  if (first < end) madvise(heap_ + first, end - first, MADV_DONTNEED);
}

void Memory::SetShared(std::byte* address, std::size_t bytes, int protection) {
  shared_[address] = {bytes, protection};
  if (protection == 0) shared_.erase(address);
  mprotect(address, bytes, accesses_ > 0 ? protection : PROT_NONE);
}

}  // namespace emulator
