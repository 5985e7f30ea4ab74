#pragma once

#include <span>

#include "ops/cuda/context.h"
#include "ops/cuda/kernels/gemm.h"

namespace moiety::cuda {

// The matrices of all groups, and the room that the largest one's inputs need.
struct Matrices {
  Matrices(const Context& context, const Matrix& only);
  Matrices(Context& context, DeviceSpan<Matrix> all);
  explicit Matrices(const PerGroup<Matrix>& groups) : table(groups) {}

  void Fit(const Context& context, const Matrix& matrix);

  PerGroup<Matrix> table;
  Staged inputs;  // Without data.
  int outputs = 0;
};

// Head h of `out` is the product of matrix h with head h of `x`, or with all of `x` if that has no heads.
// Such matrices must take the same inputs.
void MultiplyHeads(Context& context, Tensor x, const Matrices& matrices, Tensor out, Arena scratch);

}  // namespace moiety::cuda
