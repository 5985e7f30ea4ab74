#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "ops/cpu/isa.h"
#include "ops/cpu/staging.h"
#include "ops/device.h"

// The CPU kernels: inner loops, compiled once per instruction set from one source. Each call runs on one
// thread; the *_ops.cpp files divide the work among threads.

namespace moiety::cpu {

// Rows of fp32 that a kernel reads or writes.
struct FloatRows {
  float* data = nullptr;
  std::int64_t stride = 0;

  float* operator[](std::int64_t row) const { return data + row * stride; }
};

// Prefetches a range into L2. It must be inlined, since GCC drops the call of a function that only
// prefetches.
[[gnu::always_inline]] inline void PrefetchBytes(const std::byte* first, std::int64_t count) {
  for (std::int64_t byte = 0; byte < count; byte += kLineBytes) __builtin_prefetch(first + byte, 0, 2);
}

// The kernels that work on one row: conversions, staging, norms and activations.
struct RowKernels {
  // `widen` converts to fp32, and `narrow` from it. `dtype` is F32, F16 or BF16, or for whole rows a scaled
  // type.
  void (*widen)(const void* source, DType dtype, int count, float* target);
  void (*narrow)(const float* source, int count, DType dtype, void* target);
  // Conversions from and to E4M3, where values = scale * codes. `narrow_fp8` saturates.
  void (*widen_fp8)(const void* codes, int count, float scale, float* values);
  void (*narrow_fp8)(const float* values, int count, float scale, void* codes);
  // Writes values in the form that a GEMM reads. They begin at the start of a group, and `count` is a
  // multiple of kStepCols.
  void (*stage)(const float* values, int count, const InputForm& form, StagedRow target);
  // sum += weight * source. `source` is F32 or BF16.
  void (*accumulate)(const void* source, DType dtype, float weight, int count, float* sum);
  void (*rms_norm)(const float* x, const float* gain, float epsilon, int count, float* out);
  // Applies an FFN's activation, and writes the result over `up`. `gate` is null for a plain FFN.
  void (*activate)(const Activation& activation, const float* gate, float* up, int count);
  // out = f(x), or with `factors`, out = factors * f(x). `out` may be either input.
  void (*pointwise)(const Pointwise& f, const float* x, const float* factors, int count, float* out);
  float (*dot)(const float* first, const float* second, int count);
  // sum += first * second
  void (*multiply_add)(const float* first, const float* second, int count, float* sum);
};

// The kernels for rows that dispatch and combine move between ranks. `dtype` is F32, F16 or BF16.
struct WireKernels {
  // A memcpy. glibc's can take ten times as long for a row on Zen 3, depending on where in their pages the
  // source and the target lie.
  void (*copy)(const void* source, std::int64_t bytes, void* target);
  // A copy with non-temporal stores, for another core to read. It bypasses the caches because taking a line
  // back from the core that read it last is slower than memory, unless the two cores share a cache.
  void (*stream)(const void* source, std::int64_t bytes, void* target);
  // out = the sum of weights[i] * rows[i], in order, in fp32. `out` has the rows' type.
  void (*weighted_sum)(const void* const* rows, const float* weights, int count, DType dtype, int cols,
                       void* out);
  // Quantises a row to E4M3 codes, with a dequantisation scale for each kScaledCols columns.
  void (*quantize_fp8)(const void* row, DType dtype, int cols, bool power_of_two, std::uint8_t* codes,
                       float* scales);
};

// A GEMM is computed in strips of this many outputs, unless that would leave threads idle.
inline constexpr int kStripOutputs = 64;
// Up to this many rows, a kernel can work on a single panel. More rows need two.
inline constexpr int kSinglePanelRows = 4;
constexpr int NarrowestStrip(int rows) { return rows <= kSinglePanelRows ? kPanelRows : 2 * kPanelRows; }

// Returns the address of the panel that has an output's weights.
inline const std::byte* PanelOf(const Matrix& weights, int output) {
  return weights.data.address() + output / kPanelRows * weights.panel_bytes();
}

// The GEMM kernel for one matrix, and the form in which it needs its inputs staged.
struct Product {
  InputForm form;
  // out[r][c] = x[r] . weights[outputs.first + c]. `outputs` begins at a multiple of NarrowestStrip, and
  // `out` must have room for whole strips. `next_weights` is the panel at which the thread's next call will
  // most likely begin, or null. It is only prefetched.
  void (*multiply)(const StagedRows& x, const Matrix& weights, Range outputs, FloatRows out,
                   const std::byte* next_weights);
};

// The entry point of the GEMM kernels, which picks one by the weights' encoding and the inputs' rounding.
struct GemmKernels {
  Product (*choose)(const Matrix& weights, InputRounding rounding, Isa isa);
};

// The kernels that quantise weights while they load, and rotate the inputs to match.
struct QuantizeKernels {
  // Applies the Hadamard transform of MatrixLayout::rotated, in place.
  void (*rotate)(float* values, int count);
  // Quantises one packed panel; QuantizePanel in ops/panel.h describes the arguments.
  void (*quantize)(Encoding from, const std::byte* floats, const MatrixLayout& layout, std::byte* panel);
};

// Attention takes a separate softmax over each span of this many keys, and then merges the spans.
inline constexpr int kSpanKeys = 256;
// A vector lane is a key. The keys that a kernel gets start at a multiple of this, so that a key's lane, and
// with it the order of every sum, does not depend on the other queries.
inline constexpr int kKeyAlignment = 16;
// The most keys, or value columns, that a kernel computes at a time.
inline constexpr int kAttendedLanes = 64;

// The state of one query's softmax is a row of floats: the largest score, the sum of weights, and the
// weighted sum of each value column.
inline constexpr int kStateMax = 0;
inline constexpr int kStateSum = 1;
inline constexpr int kStateValues = 16;
constexpr int StateCols(int value_cols) { return kStateValues + RoundUp(value_cols, kAttendedLanes); }
// The maximum of no scores. It is finite so that differences of maxima are never NaN.
inline constexpr float kNoScore = -1e30F;

// The stride of a kernel's rows of scores. It is no power of two, whose rows would share cache sets.
inline constexpr int kScoreCols = kSpanKeys + 16;

// The addresses of up to a span of rows, which may lie anywhere.
struct SpanRows {
  // Sets the count, once that many addresses are written. The last repeats up to a whole block of lanes.
  void Close(int rows) {
    count = rows;
    if (rows > 0) std::fill(at + rows, at + RoundUp(rows, kAttendedLanes), at[rows - 1]);
  }

  int count = 0;
  const std::byte* at[kSpanKeys];
};

// Where keys and values lie in their rows, and how they are stored.
struct RowFormat {
  DType dtype = DType::kF32;  // Or BF16, or F8E4M3.
  // Whether to use dot products of BF16 pairs. Queries and softmax weights are then rounded to BF16.
  bool in_pairs = false;
  int key_cols = 0;  // From the start of a row.
  Range value_cols;
  float score_scale = 1;
  float value_scale = 1;

  int row_bytes() const { return static_cast<int>(std::max(key_cols, value_cols.end()) * SizeOf(dtype)); }
};

// Some queries, and the keys that they all read.
struct SpanInputs {
  const RowFormat& format;
  FloatRows queries;  // BF16 if `in_pairs`. Each is padded with zeros to a whole word.
  int query_count;
  const SpanRows& rows;
  const SpanRows* next_rows;  // Prefetched meanwhile, unless null.
  float* scores;              // Scratch, with kScoreCols for each query.
};

// The kernels of attention and of its indexer. A query is a row, and rows never mix, so its bits do not
// depend on its neighbours. Queries that share a key (GQA, MLA, a prompt) share its load too.
struct AttentionKernels {
  // Computes each query's state over the rows that it sees, which count from the span's first.
  void (*attend)(const SpanInputs& in, const Range* visible, FloatRows states);
  // Folds the states of later keys into `states`.
  void (*merge)(FloatRows later, int rows, int value_cols, FloatRows states);
  // out[k] = the sum of weights[q] * relu(queries[q] . keys[k]), or -infinity for a NaN.
  void (*index)(const SpanInputs& in, const float* weights, float* out);
};

// One strip of one head's state in the delta rule, and the rows that advance it.
struct DeltaStrip {
  int rows = 0;
  int key_cols = 0;
  int cols = 0;  // At most DeltaInputs::kStripCols.
  bool decays_by_col = false;
  FloatRows queries;
  FloatRows keys;
  FloatRows values;
  FloatRows decays;
  FloatRows betas;
  FloatRows out;
  // States of [key_cols][kStripCols], aligned to 64 bytes. The rows are applied in `work`.
  const float* source = nullptr;
  float* work = nullptr;
  float* target = nullptr;
};

// The kernels of the operations in ops/recurrent.h.
struct RecurrentKernels {
  // out = silu(the sum of inputs[i] * taps[i])
  void (*convolve)(std::span<const float* const> inputs, FloatRows taps, int count, float* out);
  void (*decays)(const DecayWeights& weights, int count, float* logits);
  void (*delta_rule)(const DeltaStrip& strip);
  // Adds a row to an online softmax of each column, which is laid out as in Pooling. It is empty where its
  // sum of weights is 0. `logits` and `bias` may both be null.
  void (*pool)(const float* values, const float* logits, const float* bias, int count, FloatRows softmax);
};

// The sampler keeps a maximum or a sum for each block of this many logits, so that it need search only a few
// blocks.
inline constexpr int kLogitBlock = 256;

// The parameters that turn logits into unnormalised probabilities.
struct Tempering {
  float largest = 0;
  float temperature = 1;
  float least_weight = 0;
};

// The sampler's passes over a row of logits.
struct LogitKernels {
  // Finds the largest logit of each block. Returns whether all logits are finite.
  bool (*find_maxima)(const float* logits, int count, float* maxima);
  // weights = e^((logits - largest) / temperature), or 0 where that is below `least_weight`. `sums` gets each
  // block's sum.
  void (*weigh)(const float* logits, int count, const Tempering& tempering, float* weights, float* sums);
};

RowKernels GetRowKernels(Isa isa);
WireKernels GetWireKernels(Isa isa);
GemmKernels GetFloatGemmKernels(Isa isa);
GemmKernels GetIntegerGemmKernels(Isa isa);
QuantizeKernels GetQuantizeKernels(Isa isa);
AttentionKernels GetAttentionKernels(Isa isa);
RecurrentKernels GetRecurrentKernels(Isa isa);
LogitKernels GetLogitKernels(Isa isa);

}  // namespace moiety::cpu
