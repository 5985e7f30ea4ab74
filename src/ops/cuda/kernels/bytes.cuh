#pragma once

#include "ops/cuda/kernels/block.cuh"

namespace moiety::cuda {

// Copies bytes with all threads of the block.
MOIETY_DEVICE void CopyBytes(const void* source, std::int64_t bytes, void* target) {
  const auto copy = [&]<class Word>(Word) {
    for (std::int64_t i = Thread(); i < bytes / std::int64_t{sizeof(Word)}; i += Threads())
      static_cast<Word*>(target)[i] = static_cast<const Word*>(source)[i];
  };
  const std::uintptr_t bits =
      reinterpret_cast<std::uintptr_t>(source) | reinterpret_cast<std::uintptr_t>(target) | bytes;
  bits % sizeof(uint4) == 0 ? copy(uint4{}) : copy(std::byte{});
}

}  // namespace moiety::cuda
