#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

namespace emulator {

// The emulated GPU's memory. Outside an Access it is protected, so host code that touches it crashes as it
// would with a real GPU. New memory is poisoned, and an address is never used twice. A write past either end
// is found when the memory is freed; under ASan, reads and writes are found at once.
class Memory {
 public:
  static constexpr std::size_t kTotalBytes = std::size_t{2} << 30;

  // A guard that makes the memory accessible while it lives.
  class Access {
   public:
    explicit Access(Memory& memory) : memory_(memory) { memory.Protect(/*open=*/true); }
    ~Access() { memory_.Protect(/*open=*/false); }
    Access(const Access&) = delete;
    Access& operator=(const Access&) = delete;

   private:
    Memory& memory_;
  };

  Memory();

  std::size_t free_bytes() const { return kTotalBytes - used_; }
  // Returns null if there is no room.
  std::byte* Allocate(std::size_t bytes);
  void Free(std::byte* address);

  // Registers a range shared between processes, with its protection inside an Access. A `protection` of 0
  // forgets the range.
  void SetShared(std::byte* address, std::size_t bytes, int protection);

 private:
  struct Shared {
    std::size_t bytes;
    int protection;
  };

  void Protect(bool open);

  std::byte* heap_;
  std::byte* top_;
  std::size_t used_ = 0;
  int accesses_ = 0;
  std::map<std::byte*, std::size_t> sizes_;
  std::map<std::byte*, Shared> shared_;
};

}  // namespace emulator
