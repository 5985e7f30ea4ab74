#pragma once

#include <span>

#include "ops/cuda/context.h"
#include "ops/cuda/kernels/gemm.h"

// The host side of GEMMs, as far as attention needs it too. matrix_ops.cpp defines it.

namespace moiety::cuda {

// The weights of a grouped GEMM, one matrix for each group, with buffer shapes that fit any of them.
struct Matrices {
  Matrices(const Context& context, const Matrix& only);
  Matrices(Context& context, DeviceSpan<Matrix> all);
  explicit Matrices(const PerGroup<Matrix>& groups) : table(groups) {}

  // Grows `inputs` and `outputs` to fit `matrix`.
  void Fit(const Context& context, const Matrix& matrix);

  PerGroup<Matrix> table;
  Staged inputs;  // The shape of the staged inputs, with no data.
  int outputs = 0;
};

// Multiplies matrix h with head h of `x`, into head h of `out`. If `x` has only one head, all matrices read
// that, and so must stage their inputs alike.
void MultiplyHeads(Context& context, Tensor x, const Matrices& matrices, Tensor out, Arena scratch);

}  // namespace moiety::cuda
