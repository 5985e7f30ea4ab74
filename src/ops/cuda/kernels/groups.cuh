#pragma once

#include "ops/cuda/kernels/gemm.h"
#include "ops/cuda/kernels/values.cuh"

// Device-side access to the PerGroup tables of a grouped GEMM.

namespace moiety::cuda {

template <class T>
MOIETY_DEVICE const T& Of(const PerGroup<T>& table, int group) {
  return table.first == nullptr ? table.only : *As<T>(table.first + std::int64_t{group} * table.stride);
}

}  // namespace moiety::cuda
