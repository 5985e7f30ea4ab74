// The sampler's kernels: maxima and exponentials over a row of logits.

#include <limits>

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/logit_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

// Loads a vector of logits. Lanes past `count` are -infinity.
HWY_INLINE Floats LoadLogits(const float* logits, int count) {
  if (HWY_LIKELY(count >= kLanes)) return LoadFloats(logits);
  return hn::IfThenElse(hn::FirstN(kF32, count), LoadSome(logits, count),
                        hn::Set(kF32, -std::numeric_limits<float>::infinity()));
}

bool FindMaxima(const float* logits, int count, float* maxima) {
  for (int first = 0; first < count; first += kLogitBlock) {
    const int end = std::min(first + kLogitBlock, count);
    Floats largest = LoadLogits(logits + first, end - first);
    for (int i = first + kLanes; i < end; i += kLanes)
      largest = hn::Max(largest, LoadLogits(logits + i, end - i));
    *maxima++ = hn::GetLane(hn::MaxOfLanes(kF32, largest));
  }
  return std::isfinite(LargestMagnitude(logits, count));
}

void WeighLogits(const float* logits, int count, const Tempering& tempering, float* weights, float* sums) {
  const Floats largest = hn::Set(kF32, tempering.largest);
  const Floats temperature = hn::Set(kF32, tempering.temperature);
  const Floats least = hn::Set(kF32, tempering.least_weight);
  for (int first = 0; first < count; first += kLogitBlock) {
    const int end = std::min(first + kLogitBlock, count);
    Floats sum = hn::Zero(kF32);
    for (int i = first; i < end; i += kLanes) {
      Floats weight = ExpNonPositive((LoadLogits(logits + i, end - i) - largest) / temperature);
      weight = hn::IfThenZeroElse(hn::Lt(weight, least), weight);
      StoreSome(weight, weights + i, end - i);
      sum += weight;
    }
    *sums++ = hn::GetLane(hn::SumOfLanes(kF32, sum));
  }
}

LogitKernels Table() { return {FindMaxima, WeighLogits}; }

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
LogitKernels GetLogitKernels(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
