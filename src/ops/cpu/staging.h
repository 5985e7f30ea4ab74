#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/split.h"

// Staged rows: a GEMM's inputs, laid out in the order in which its kernel reads them: by register tile, then
// by step of 32 columns, then by row. A row's step is a run of 32-bit words, each of which is multiplied with
// one operand of the weights.

namespace moiety::cpu {

inline constexpr int kStepCols = 32;
// Tiles up to this height come in every size. A taller one comes only at the instruction set's full height.
inline constexpr int kShortTileRows = 6;

// The element type of staged rows.
enum class InputType : std::uint8_t {
  kF32,
  kBF16,
  kInt16,
  kInt8,
  kInt8InHalves,  // For a dot product that sums each half of a word in 16 bits.
};

constexpr bool IsInteger(InputType type) { return type >= InputType::kInt16; }
constexpr int ValueBytes(InputType type) {
  return type == InputType::kF32 ? 4 : type == InputType::kBF16 || type == InputType::kInt16 ? 2 : 1;
}

// A run is the columns whose integer products are summed before scales are applied: half a step, or up to a
// few steps.
inline constexpr int kShortRunCols = kStepCols / 2;

// The quantisation parameters that follow the values of each integer step. Only those of a run's first step
// are read.
struct StepHeader {
  struct Run {
    // -zero * the sum of the run's integers. A dot product with unsigned codes starts from it.
    std::uint32_t offset;
    float sum;  // Of the rounded inputs, for the weights' minimums.
  };

  float scale;
  Run runs[2];  // The second is for short runs.
};

constexpr int StepBytes(InputType type) {
  return kStepCols * ValueBytes(type) + (IsInteger(type) ? static_cast<int>(sizeof(StepHeader)) : 0);
}

// The format in which a GEMM kernel needs its input rows.
struct InputForm {
  InputType type = InputType::kF32;
  int steps = 0;
  int run_cols = kStepCols;
  int largest = 0;    // The integer that a group's largest magnitude becomes.
  int zero = 0;       // The operand that stands for a weight of 0.
  int tile_rows = 1;  // The tallest tile.

  // Returns the columns that share a scale.
  int group_cols() const { return std::max(run_cols, kStepCols); }
  std::int64_t row_bytes() const { return std::int64_t{steps} * StepBytes(type); }
  bool operator==(const InputForm&) const = default;
};

// The location of one staged row: its first step, and the bytes from each step to the next.
struct StagedRow {
  std::byte* first_step = nullptr;
  std::int64_t stride = 0;

  StagedRow From(int col) const { return {first_step + col / kStepCols * stride, stride}; }
};

// A block of staged rows.
struct StagedRows {
  std::byte* data = nullptr;
  int rows = 0;
  InputForm form;

  // Calls body(range of rows) for each tile. The rows left after the tall tiles are split evenly: 7 is 4 + 3,
  // since a tile of 1 would waste the multipliers.
  template <class Body>
  void ForEachTile(const Body& body) const {
    const int short_rows = std::min(form.tile_rows, kShortTileRows);
    for (int first = 0; first < rows;) {
      const int left = rows - first;
      const bool tall = form.tile_rows > short_rows && left >= form.tile_rows;
      const int height = tall ? form.tile_rows : CeilDiv(left, CeilDiv(left, short_rows));
      body(Range{first, height});
      first += height;
    }
  }

  // Calls body(row, StagedRow) for each row within `wanted`.
  template <class Body>
  void ForEachRow(Range wanted, const Body& body) const {
    const int step_bytes = StepBytes(form.type);
    ForEachTile([&](Range tile) {
      for (int row = std::max(tile.first, wanted.first); row < std::min(tile.end(), wanted.end()); ++row) {
        body(row, StagedRow{TileData(tile) + (row - tile.first) * step_bytes, tile.count * step_bytes});
      }
    });
  }

  std::byte* TileData(Range tile) const { return data + tile.first * form.row_bytes(); }
};

}  // namespace moiety::cpu
