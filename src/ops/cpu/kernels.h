#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "ops/cpu/isa.h"
#include "ops/cpu/staging.h"
#include "ops/matrix.h"

// The inner loops, compiled once per instruction set from one source. Each call runs on one thread; the
// other files of this folder decide who computes what.

namespace moiety::cpu {

// Rows of fp32 that a kernel reads or writes.
struct FloatRows {
  float* data = nullptr;
  std::int64_t stride = 0;

  float* operator[](std::int64_t row) const { return data + row * stride; }
};

struct RowKernels {
  // `dtype` is F32, F16 or BF16, or a scaled type if these are whole rows.
  void (*widen)(const void* source, DType dtype, int count, float* target);
  void (*narrow)(const float* source, int count, DType dtype, void* target);
  // values = scale * codes. Narrowing saturates.
  void (*widen_fp8)(const void* codes, int count, float scale, float* values);
  void (*narrow_fp8)(const float* values, int count, float scale, void* codes);
  // `count` is whole steps, from the start of a group.
  void (*stage)(const float* values, int count, const InputForm& form, StagedRow target);
  // sum += weight * source, which is F32 or BF16.
  void (*accumulate)(const void* source, DType dtype, float weight, int count, float* sum);
  void (*rms_norm)(const float* x, const float* gain, float epsilon, int count, float* out);
  // The result replaces `up`. `gate` is null for a plain FFN.
  void (*activate)(const Activation& activation, const float* gate, float* up, int count);
};

// For rows on their way between ranks. `dtype` is F32, F16 or BF16.
struct WireKernels {
  // glibc's memcpy takes ten times as long for a row on Zen 3, depending on where in their pages the two lie.
  void (*copy)(const void* source, std::int64_t bytes, void* target);
  // A copy for another core to read. It goes past the caches: taking a line back from the core that read it
  // last is slower than memory, unless the two share a cache.
  void (*stream)(const void* source, std::int64_t bytes, void* target);
  // out = the sum of weights[i] * rows[i], in order, in fp32. `out` has the rows' type.
  void (*weighted_sum)(const void* const* rows, const float* weights, int count, DType dtype, int cols,
                       void* out);
  // E4M3 codes, and for each group of columns the scale that they are to be multiplied by.
  void (*quantize_fp8)(const void* row, DType dtype, int cols, bool power_of_two, std::uint8_t* codes,
                       float* scales);
};

// Products are computed in strips of this many outputs.
inline constexpr int kStripOutputs = 64;

// How one matrix is multiplied.
struct Product {
  InputForm form;
  // out[r][c] = x[r] . weights[outputs.first + c]. It starts at a strip, and writes whole strips.
  void (*multiply)(const StagedRows& x, const Matrix& weights, Range outputs, FloatRows out);
};

struct GemmKernels {
  Product (*choose)(const Matrix& weights, InputRounding rounding, Isa isa);
};

struct QuantizeKernels {
  // The transform of MatrixLayout::rotated, in place.
  void (*rotate)(float* values, int count);
  // QuantizePanel.
  void (*quantize)(Encoding from, const std::byte* floats, const MatrixLayout& layout, std::byte* panel);
};

// Attention runs on tiles of 16 queries, one per lane. Lanes never mix, so a query's bits do not depend on
// its neighbours, and heads that share a key (GQA, MLA) share its load too.
inline constexpr int kTileQueries = 16;

struct alignas(64) Lanes {
  float of[kTileQueries];
};

// The positions that each query of a tile sees, both ends included.
struct Visibility {
  std::int32_t first[kTileQueries];
  std::int32_t last[kTileQueries];
};

// A softmax in progress is an array of Lanes: the largest score, the sum of weights, then the weighted sum
// of each value column.
inline constexpr int kStateMax = 0;
inline constexpr int kStateSum = 1;
inline constexpr int kStateValues = 2;
// The maximum of no scores. It is finite so that differences of maxima are never NaN.
inline constexpr float kNoScore = -1e30F;

inline constexpr int kSpanKeys = 256;

// The same columns of up to kSpanKeys rows, which may lie anywhere.
struct KeyRows {
  std::span<const std::byte* const> rows;
  Range cols;
  DType dtype = DType::kF32;  // Or BF16, or F8E4M3.
  float scale = 1;            // Of FP8.
  // Whether the products are of BF16 pairs. A lane of a query then has two columns, and weights are rounded.
  bool in_pairs = false;
};

// `lanes` is how many queries the tile really has; the others may be skipped.
struct AttentionKernels {
  // scores[k] = keys[k] . queries. It fetches the rows ahead, as far as `row_bytes`.
  void (*score)(const Lanes* queries, int lanes, const KeyRows& keys, int row_bytes, Lanes* scores);
  // Turns the scores of the keys from `first_position` on into weights, and sets the state's max and sum.
  void (*softmax)(Lanes* scores, int count, int first_position, const Visibility& visible, float scale,
                  Lanes* state);
  // sums[c] = the sum of weights[k] * values[k][c], in order of k. It may overwrite the weights.
  void (*weigh)(Lanes* weights, int lanes, const KeyRows& values, Lanes* sums);
  // Folds the state of later keys into `state`.
  void (*merge)(const Lanes* later, int cols, Lanes* state);
};

// A sampler sums up blocks of this many logits, so that it need look into only a few.
inline constexpr int kLogitBlock = 256;

struct Tempering {
  float largest = 0;
  float temperature = 1;
  float least_weight = 0;
};

struct LogitKernels {
  // Of each block. Returns whether all logits are finite.
  bool (*find_maxima)(const float* logits, int count, float* maxima);
  // weights = e^((logits - largest) / temperature), or 0 below the least; and each block's sum.
  void (*weigh)(const float* logits, int count, const Tempering& tempering, float* weights, float* sums);
};

RowKernels GetRowKernels(Isa isa);
WireKernels GetWireKernels(Isa isa);
GemmKernels GetGemmKernels(Isa isa);
QuantizeKernels GetQuantizeKernels(Isa isa);
AttentionKernels GetAttentionKernels(Isa isa);
LogitKernels GetLogitKernels(Isa isa);

}  // namespace moiety::cpu
