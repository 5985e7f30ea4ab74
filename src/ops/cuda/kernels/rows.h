#pragma once

#include "ops/attention.h"
#include "ops/cuda/kernels/arguments.h"
#include "ops/pointwise.h"

// The row-wise kernels, which the matching methods of Device document. All but Normalize take any grid.

namespace moiety::cuda {

inline constexpr int kRowThreads = 128;

struct EmbedArgs {
  static constexpr Kernel kKernel{"Embed", kRowThreads};
  Matrix table;
  int first_token;
  const std::int32_t* tokens;
  float scale;
  View out;
};

// A kernel that copies or gathers rows, in the shape of `target`. Source and target may each have any type.
struct CopyRowsArgs {
  static constexpr Kernel kKernel{"CopyRows", kRowThreads};
  View source;
  View target;
  const std::int32_t* source_rows = nullptr;  // The source of each target row. If null, row r reads row r.
};

struct ClampArgs {
  static constexpr Kernel kKernel{"Clamp", kRowThreads};
  View x;
  float limit;
};

struct GateRowsArgs {
  static constexpr Kernel kKernel{"GateRows", kRowThreads};
  View logits;
  View x;
};

// The kernel of Apply, x = f(inputs), and of Gate, x *= f(inputs).
struct ApplyPointwiseArgs {
  static constexpr Kernel kKernel{"ApplyPointwise", kRowThreads};
  Pointwise f;
  View inputs;
  bool gates;
  View x;
};

struct AddRowsArgs {
  static constexpr Kernel kKernel{"AddRows", kRowThreads};
  View x;
  float scale;
  View sum;
};

// The RMSNorm and LayerNorm kernel, with one block for each head of each row. Any `delta` is first added to
// `x`.
struct NormalizeArgs {
  static constexpr Kernel kKernel{"Normalize", 256};
  View x;
  View delta;
  float delta_scale;
  const float* gain;
  const float* bias;
  float epsilon;
  View out;
};

// The RMSNorm kernel for rows of several heads. A head is too narrow to fill a block, so each has one warp.
struct NormalizeHeadsArgs {
  static constexpr Kernel kKernel{"NormalizeHeads", kRowThreads};
  View x;
  const float* gain;
  float epsilon;
  View out;
};

struct RopeAnglesArgs {
  static constexpr Kernel kKernel{"RopeAngles", kRowThreads};
  const std::int32_t* positions;
  const float* frequencies;
  float scale;
  View angles;
};

struct RopeArgs {
  static constexpr Kernel kKernel{"Rope", kRowThreads};
  View angles;
  RopeStyle style;
  View x;
};

struct StoreInCacheArgs {
  static constexpr Kernel kKernel{"StoreInCache", kRowThreads};
  View x;
  const std::int32_t* slots;
  View cache;  // Starts at the first column to write.
  std::int64_t page_bytes;
  float inverse_scale;
};

}  // namespace moiety::cuda
