#pragma once

#include <cstddef>
#include <cstdint>

#include "base/tensor.h"

// The types that the host and the kernels share. Kernel X takes one argument, an XArgs, whose `kKernel`
// describes it.

namespace moiety::cuda {

inline constexpr int kWarp = 32;
// The width of a chunk: the columns that a warp of a row-wise kernel takes at a time, which share one scale.
inline constexpr int kChunkCols = kScaledCols;

// A kernel's name and launch bounds.
struct Kernel {
  const char* name;
  int threads;
  int resident_blocks = 1;  // Blocks that must fit on one SM, which limits the registers.
  int shared_bytes = 0;  // The size of its LargeShared object. sm_86, sm_89 and sm_120 have 99 KiB at most.
};

// A Tensor that kernels can read.
struct View {
  View() = default;
  View(Tensor tensor)  // NOLINT: it is the same thing
      : data(tensor.address()),
        row_bytes(tensor.row_bytes()),
        head_bytes(tensor.head_bytes()),
        rows(tensor.rows()),
        heads(tensor.heads()),
        cols(tensor.cols()),
        dtype(tensor.dtype()) {}

  constexpr std::byte* At(std::int64_t row, int head = 0) const {
    return data + row * row_bytes + head * head_bytes;
  }
  constexpr std::int64_t chunks() const { return std::int64_t{rows} * heads * CeilDiv(cols, kChunkCols); }

  std::byte* data = nullptr;
  std::int64_t row_bytes = 0;
  std::int64_t head_bytes = 0;
  int rows = 0;
  int heads = 1;
  int cols = 0;
  DType dtype = DType::kF32;
};

}  // namespace moiety::cuda
