#pragma once

#include "ops/code_place.h"
#include "ops/cuda/kernels/values.cuh"
#include "ops/matrix.h"

// Reading single weights and the entries of their headers. The packed layout is the same as on the CPU.

namespace moiety::cuda {

MOIETY_DEVICE const CodeTable& DeviceTableOf(Encoding encoding) {
  static constexpr auto kTables = kCodeTables;  // Device code cannot index an array of the host.
  return kTables[TableIndex(encoding)];
}

MOIETY_DEVICE DType FloatTypeOf(Encoding encoding) {
  return encoding == Encoding::kF32 ? DType::kF32 : encoding == Encoding::kF16 ? DType::kF16 : DType::kBF16;
}

// Returns the factor of a subgroup's scale, from its byte in the header.
MOIETY_DEVICE float ScaleFactor(SubScales type, std::uint32_t byte) {
  if (type == SubScales::kE4M3) return WidenE4M3(byte);
  return static_cast<float>(type == SubScales::kNibbles ? static_cast<int>(byte & 15)
                                                        : static_cast<std::int8_t>(byte));
}

// Returns the factor of a subgroup's minimum, from its byte in the subgroup's last table.
MOIETY_DEVICE float MinFactor(SubScales type, std::uint32_t byte) {
  return static_cast<float>(type == SubScales::kNibbles ? static_cast<int>(byte >> 4)
                                                        : static_cast<std::int8_t>(byte));
}

// Returns one weight, dequantised.
MOIETY_DEVICE float WeightAt(const Matrix& matrix, int row, int col) {
  const Encoding encoding = matrix.encoding;
  const int bits = BitsOf(encoding);
  const std::byte* panel = matrix.data.address() + row / kPanelRows * matrix.panel_bytes();
  row %= kPanelRows;
  if (!HasScales(encoding))
    return Load(panel + col * bits / 32 * kLineBytes + 4 * row, FloatTypeOf(encoding), col % (32 / bits));

  const std::byte* header = panel + col / matrix.group_cols * matrix.group_bytes();
  col %= matrix.group_cols;
  const CodePlace place(bits, col / 4);
  const auto* bytes = As<std::uint8_t>(header + matrix.header_bytes()) + place.line * kLineBytes + 4 * row;
  const int both = bytes[col % 4] | (place.straddles() ? bytes[kLineBytes + col % 4] << 8 : 0);
  const int code = both >> place.shift & ((1 << bits) - 1);

  float scale = Load(header, matrix.scale_type, row);
  float min = matrix.has_mins ? Load(header + matrix.scale_bytes(), matrix.scale_type, row) : 0;
  if (matrix.has_subgroups()) {
    const auto* factors = As<std::uint8_t>(header + matrix.first_subgroup_byte()) +
                          col / matrix.subgroup_cols * matrix.subgroup_bytes() + row;
    scale *= ScaleFactor(matrix.sub_scales, factors[0]);
    min *= MinFactor(matrix.sub_scales, factors[matrix.subgroup_bytes() - kPanelRows]);
  }
  if (encoding == Encoding::kFp8) return scale * WidenE4M3(code);
  if (HasTable(encoding)) {
    const CodeTable& table = DeviceTableOf(encoding);
    return scale * (table.unit * static_cast<float>(table.levels[code])) + min;
  }
  const int zero = matrix.has_zeros  ? As<std::uint8_t>(header + matrix.scale_bytes())[row]
                   : matrix.has_mins ? 0
                                     : MiddleCode(encoding);
  return scale * static_cast<float>(code - zero) + min;
}

}  // namespace moiety::cuda
