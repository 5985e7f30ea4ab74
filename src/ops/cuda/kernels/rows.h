#pragma once

#include "ops/attention.h"
#include "ops/cuda/kernels/arguments.h"

// The kernels that treat each row on its own. Device has their contracts. All but Normalize take any grid.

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

// Of `target`'s shape. Both may have any type.
struct CopyRowsArgs {
  static constexpr Kernel kKernel{"CopyRows", kRowThreads};
  View source;
  View target;
  const std::int32_t* source_rows = nullptr;  // Null for the same ones.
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

struct AddRowsArgs {
  static constexpr Kernel kKernel{"AddRows", kRowThreads};
  View x;
  float scale;
  View sum;
};

// A block for each head of each row. With a delta, that is first added to x.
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
  View cache;  // From the first column that is written.
  int cache_heads;
  float inverse_scale;
};

}  // namespace moiety::cuda
