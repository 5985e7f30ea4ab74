#include <cmath>

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/row_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

void Widen(const void* source, DType dtype, int count, float* target) {
  if (dtype == DType::kF32) {
    std::memcpy(target, source, count * sizeof(float));
    return;
  }
  const auto* halves = static_cast<const std::uint16_t*>(source);
  for (int i = 0; i < count; i += kLanes) StoreSome(LoadSome(halves + i, count - i), target + i, count - i);
}

void Narrow(const float* source, int count, DType dtype, void* target) {
  if (dtype == DType::kF32) {
    std::memcpy(target, source, count * sizeof(float));
    return;
  }
  for (int i = 0; i < count; i += kLanes) {
    StoreSome(RoundToBF16(LoadSome(source + i, count - i)), static_cast<std::uint16_t*>(target) + i,
              count - i);
  }
}

void Quantize(const float* values, QuantizedGroup& group) {
  group.scale = std::max(LargestMagnitude(values, kInt8GroupCols) / 32767, 0x1p-120F);
  const Floats inverse = hn::Set(kF32, 1 / group.scale);
  const Floats shifter = hn::Set(kF32, 0x1.8p23F);  // Rounds to an integer, in the low bits.
  for (int i = 0; i < kInt8GroupCols; i += kLanes) {
    const Floats shifted = LoadFloats(values + i) * inverse + shifter;
    const Ints steps = hn::BitCast(kAs<std::int32_t>, shifted) - hn::BitCast(kAs<std::int32_t>, shifter);
    hn::StoreU(hn::DemoteTo(kAs<std::int16_t>, steps), kAs<std::int16_t>, group.values + i);
  }
}

void Stage(const void* source, DType dtype, int count, bool quantized, std::byte* target) {
  for (int first = 0; first < count; first += kInt8GroupCols, target += StagedRows::GroupBytes(quantized)) {
    HWY_ALIGN float buffer[kInt8GroupCols];
    float* values = quantized ? buffer : reinterpret_cast<float*>(target);
    const int cols = std::min(kInt8GroupCols, count - first);
    Widen(static_cast<const std::byte*>(source) + first * SizeOf(dtype), dtype, cols, values);
    std::fill(values + cols, values + kInt8GroupCols, 0.0F);
    if (quantized) Quantize(values, *reinterpret_cast<QuantizedGroup*>(target));
  }
}

template <class T>
void AccumulateFrom(const T* source, float weight, int count, float* sum) {
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    StoreSome(hn::MulAdd(LoadSome(source + i, left), hn::Set(kF32, weight), LoadSome(sum + i, left)), sum + i,
              left);
  }
}

void Accumulate(const void* source, DType dtype, float weight, int count, float* sum) {
  if (dtype == DType::kF32) return AccumulateFrom(static_cast<const float*>(source), weight, count, sum);
  AccumulateFrom(static_cast<const std::uint16_t*>(source), weight, count, sum);
}

void RmsNorm(const float* x, const float* gain, float epsilon, int count, float* out) {
  Floats squares = hn::Zero(kF32);
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = LoadSome(x + i, count - i);
    squares = hn::MulAdd(values, values, squares);
  }
  const float mean = hn::GetLane(hn::SumOfLanes(kF32, squares)) / static_cast<float>(count);
  const Floats scale = hn::Set(kF32, 1 / std::sqrt(mean + epsilon));
  for (int i = 0; i < count; i += kLanes) {
    StoreSome(LoadSome(x + i, count - i) * scale * LoadSome(gain + i, count - i), out + i, count - i);
  }
}

void SwiGlu(float* gate, const float* up, int count) {
  const Floats one = hn::Set(kF32, 1.0F);
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = LoadSome(gate + i, count - i);
    const Floats small = ExpNonPositive(hn::Neg(hn::Abs(x)));
    const Floats sigmoid = hn::IfThenElse(hn::Lt(x, hn::Zero(kF32)), small, one) / (one + small);
    StoreSome(x * sigmoid * LoadSome(up + i, count - i), gate + i, count - i);
  }
}

RowKernels Table() { return {Widen, Narrow, Stage, Accumulate, RmsNorm, SwiGlu}; }

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
RowKernels GetRowKernels(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
