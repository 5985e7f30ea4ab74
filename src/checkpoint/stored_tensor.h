#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "checkpoint/file.h"

namespace moiety {

struct BlockType;
class ReadAhead;

using Shape = std::vector<std::int64_t>;

// A tensor of a checkpoint: in a file, in memory, or generated for dummy weights.
struct StoredTensor {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  const File* file = nullptr;
  std::int64_t offset = 0;
  const std::byte* memory = nullptr;
  std::optional<float> dummy_constant;  // If set, a dummy tensor holds this value instead of noise.
  // If set, the tensor is stored as blocks of this type, and is read as the F32 values that they stand for.
  const BlockType* blocks = nullptr;
  const ReadAhead* read_ahead = nullptr;  // If set, what it holds of the file is taken from there.

  std::int64_t elements() const;
  // Returns the bytes of the file that hold `count` elements from element `first` on.
  FileExtent ExtentOf(std::int64_t first, std::int64_t count) const;
  // Reads `count` elements from element `first` on: as stored, or widened to fp32.
  void Read(std::int64_t first, std::int64_t count, void* target) const;
  void ReadWidened(std::int64_t first, std::int64_t count, float* target) const;
  // Returns `count` blocks from block `first` on, as stored. They are read into `room` unless they are in
  // memory.
  const std::uint8_t* ReadBlocks(std::int64_t first, std::int64_t count,
                                 std::vector<std::uint8_t>& room) const;
  // Throws "FILE: tensor NAME PROBLEM".
  [[noreturn]] void Reject(std::string_view problem) const;

 private:
  // Returns null if the bytes have to be read from the file.
  const std::byte* BytesInMemory(std::int64_t first, std::int64_t count) const;
  void ReadBytes(std::int64_t first, std::int64_t count, void* target) const;
};

}  // namespace moiety
