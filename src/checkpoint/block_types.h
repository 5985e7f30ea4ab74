#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "ops/panel.h"

namespace moiety {

// One of GGUF's quantised types. A block holds neighbouring weights of a row, and becomes one group of a
// packed matrix, with the same values.
struct BlockType {
  int id = 0;  // ggml's.
  std::string_view name;
  int cols = 0;
  int bytes = 0;
  MatrixLayout layout;  // Without rows or columns.
  void (*unpack)(const BlockType& type, const std::uint8_t* blocks, int count, CodedRow row) = nullptr;

  // Takes consecutive blocks apart, into the first `count` groups of `row`.
  void Unpack(const std::uint8_t* blocks, int count, CodedRow row) const {
    unpack(*this, blocks, count, row);
  }
  void Dequantize(const std::uint8_t* blocks, std::int64_t count, float* values) const;
};

std::span<const BlockType> BlockTypes();
// Returns the type with this id, or null if moiety does not support it.
const BlockType* FindBlockType(int id);

}  // namespace moiety
