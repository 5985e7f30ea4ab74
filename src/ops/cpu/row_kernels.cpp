// The kernels that work on one row: type conversions, staging of GEMM inputs, RMSNorm and activations.

#include <cmath>
#include <limits>

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/row_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

void NarrowFp8(const float* values, int count, float scale, void* codes) {
  for (int i = 0; i < count; i += kLanes) {
    StoreSome(RoundToE4M3(LoadSome(values + i, count - i) * hn::Set(kF32, 1 / scale)),
              static_cast<std::uint8_t*>(codes) + i, count - i);
  }
}

void WidenScaled(const void* source, DType dtype, int cols, float* target) {
  const auto* codes = static_cast<const std::int8_t*>(source);
  const auto* scales = reinterpret_cast<const float*>(codes + RoundUp(cols, 4));
  for (int first = 0; first < cols; first += kScaledCols, ++scales) {
    const int end = std::min(first + kScaledCols, cols);
    if (dtype == DType::kScaledF8) WidenFp8(codes + first, end - first, *scales, target + first);
    for (int i = first; i < end && dtype == DType::kScaledI8; i += kLanes) {
      StoreSome(hn::ConvertTo(kF32, LoadSomeBytes(codes + i, end - i)) * hn::Set(kF32, *scales), target + i,
                end - i);
    }
  }
}

void NarrowScaled(const float* source, int cols, DType dtype, void* target) {
  auto* codes = static_cast<std::int8_t*>(target);
  auto* scales = reinterpret_cast<float*>(codes + RoundUp(cols, 4));
  for (int first = 0; first < cols; first += kScaledCols, ++scales) {
    const int end = std::min(first + kScaledCols, cols);
    const float limit = dtype == DType::kScaledF8 ? 448 : 127;
    *scales = std::max(LargestMagnitude(source + first, end - first) / limit, kLeastScale);
    if (dtype == DType::kScaledF8) NarrowFp8(source + first, end - first, *scales, codes + first);
    for (int i = first; i < end && dtype == DType::kScaledI8; i += kLanes) {
      const Ints steps = RoundToInts(LoadSome(source + i, end - i) * hn::Set(kF32, 1 / *scales));
      StoreSome(hn::DemoteTo(kAs<std::int8_t>, steps), codes + i, end - i);
    }
  }
}

template <class Type>
void NarrowTo(const float* source, int count, void* target) {
  auto* values = static_cast<typename Type::Stored*>(target);
  for (int i = 0; i < count; i += kLanes)
    StoreSome(Type::Round(LoadSome(source + i, count - i)), values + i, count - i);
}

void Widen(const void* source, DType dtype, int count, float* target) {
  if (IsScaled(dtype)) return WidenScaled(source, dtype, count, target);
  (dtype == DType::kF32   ? WidenFrom<F32>
   : dtype == DType::kF16 ? WidenFrom<F16>
                          : WidenFrom<BF16>)(source, count, target);
}

void Narrow(const float* source, int count, DType dtype, void* target) {
  if (IsScaled(dtype)) return NarrowScaled(source, count, dtype, target);
  (dtype == DType::kF32   ? NarrowTo<F32>
   : dtype == DType::kF16 ? NarrowTo<F16>
                          : NarrowTo<BF16>)(source, count, target);
}

// Stages one group of kSteps steps, as one run or as two short ones.
template <class T, int kSteps, int kRuns>
HWY_INLINE void StageGroup(const float* values, const InputForm& form, StagedRow target) {
  constexpr int kRunCols = kSteps * kStepCols / kRuns;
  const bool in_halves = form.type == InputType::kInt8InHalves;
  StepHeader header{};
  header.scale =
      std::max(LargestMagnitude(values, kSteps * kStepCols) / static_cast<float>(form.largest), kLeastScale);
  const Floats inverse = hn::Set(kF32, 1 / header.scale);
  MOIETY_UNROLL for (int run = 0; run < kRuns; ++run) {
    Words sums = hn::Zero(kWords);
    for (int col = run * kRunCols; col < (run + 1) * kRunCols; col += kLanes) {
      const Ints steps = RoundToInts(LoadFloats(values + col) * inverse);
      hn::StoreU(hn::DemoteTo(kAs<T>, steps), kAs<T>,
                 reinterpret_cast<T*>(target.From(col).first_step) + col % kStepCols);
      sums += AsWords(steps);
    }
    if (in_halves) sums = sums << hn::ShiftLeft<3>(hn::Iota(kWords, 0) & hn::Set(kWords, 2));
    auto sum = static_cast<std::int32_t>(hn::GetLane(hn::SumOfLanes(kWords, sums)));
    std::uint32_t offset = static_cast<std::uint32_t>(sum) * -form.zero;
    if (in_halves) {
      offset += (offset & 0x8000) << 1;  // Repays a negative low half's borrow.
      sum = static_cast<std::int16_t>(sum) + ((sum + 0x8000) >> 16);
    }
    header.runs[run] = {offset, header.scale * static_cast<float>(sum)};
  }
  *reinterpret_cast<StepHeader*>(target.first_step + kStepCols * sizeof(T)) = header;
}

// `form` is a copy, or every store of a byte would have its fields loaded again.
template <class T>
void StageIntegers(const float* values, int count, const InputForm form, StagedRow target) {
  static_assert(kMaxGroupCols == 4 * kStepCols);  // Larger groups have subgroups, which are the runs.
  for (int first = 0; first < count; first += form.group_cols()) {
    const int steps = std::min(form.group_cols(), count - first) / kStepCols;
    if (form.run_cols < kStepCols) {
      StageGroup<T, 1, 2>(values + first, form, target.From(first));
    } else if (steps == 1) {
      StageGroup<T, 1, 1>(values + first, form, target.From(first));
    } else if (steps == 2) {
      StageGroup<T, 2, 1>(values + first, form, target.From(first));
    } else if (steps == 3) {
      StageGroup<T, 3, 1>(values + first, form, target.From(first));
    } else {
      StageGroup<T, 4, 1>(values + first, form, target.From(first));
    }
  }
}

void Stage(const float* values, int count, const InputForm& form, StagedRow target) {
  if (form.type == InputType::kInt16) return StageIntegers<std::int16_t>(values, count, form, target);
  if (IsInteger(form.type)) return StageIntegers<std::int8_t>(values, count, form, target);
  for (int col = 0; col < count; col += kStepCols) {
    std::byte* step = target.From(col).first_step;
    form.type == InputType::kF32 ? NarrowTo<F32>(values + col, kStepCols, step)
                                 : NarrowTo<BF16>(values + col, kStepCols, step);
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

void MultiplyAdd(const float* first, const float* second, int count, float* sum) {
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    StoreSome(hn::MulAdd(LoadSome(first + i, left), LoadSome(second + i, left), LoadSome(sum + i, left)),
              sum + i, left);
  }
}

float Dot(const float* first, const float* second, int count) {
  Floats sum = hn::Zero(kF32);
  for (int i = 0; i < count; i += kLanes)
    sum = hn::MulAdd(LoadSome(first + i, count - i), LoadSome(second + i, count - i), sum);
  return hn::GetLane(hn::SumOfLanes(kF32, sum));
}

void RmsNorm(const float* x, const float* gain, float epsilon, int count, float* out) {
  const float mean = Dot(x, x, count) / static_cast<float>(count);
  const Floats scale = hn::Set(kF32, 1 / std::sqrt(mean + epsilon));
  for (int i = 0; i < count; i += kLanes) {
    StoreSome(LoadSome(x + i, count - i) * scale * LoadSome(gain + i, count - i), out + i, count - i);
  }
}

// Returns the standard normal CDF, to 1e-7: Abramowitz and Stegun, 7.1.26.
HWY_INLINE Floats NormalCdf(Floats x) {
  const Floats one = hn::Set(kF32, 1.0F);
  const Floats t = one / hn::MulAdd(hn::Abs(x), hn::Set(kF32, 0.3275911F * 0.70710678F), one);
  Floats series = hn::Set(kF32, 1.061405429F);
  for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    series = hn::MulAdd(series, t, hn::Set(kF32, term));
  }
  const Floats tail = series * t * hn::Set(kF32, 0.5F) * ExpNonPositive(x * x * hn::Set(kF32, -0.5F));
  return hn::IfThenElse(hn::Lt(x, hn::Zero(kF32)), tail, one - tail);
}

HWY_INLINE Floats Apply(const Activation& activation, Floats x) {
  if (activation.function == Activation::Function::kSilu)
    return x * Sigmoid(x * hn::Set(kF32, activation.alpha));
  if (activation.function == Activation::Function::kGelu) return x * NormalCdf(x);
  // (1 + tanh y) / 2 is sigmoid(2 y).
  return x *
         Sigmoid(x * hn::MulAdd(x * x, hn::Set(kF32, 1.59576912F * 0.044715F), hn::Set(kF32, 1.59576912F)));
}

// Returns min(x, limit). Unlike hn::Min, keeps a NaN on every instruction set.
HWY_INLINE Floats AtMost(Floats x, Floats limit) { return hn::IfThenElse(hn::Gt(x, limit), limit, x); }

void Activate(const Activation& activation, const float* gate, float* up, int count) {
  const Floats limit = hn::Set(kF32, activation.limit);
  for (int i = 0; i < count; i += kLanes) {
    const Floats value = LoadSome(up + i, count - i);
    if (gate == nullptr) {
      StoreSome(Apply(activation, value), up + i, count - i);
      continue;
    }
    const Floats linear =
        hn::CopySignToAbs(AtMost(hn::Abs(value), limit), value) + hn::Set(kF32, activation.up_offset);
    StoreSome(Apply(activation, AtMost(LoadSome(gate + i, count - i), limit)) * linear, up + i, count - i);
  }
}

HWY_INLINE Floats Apply(Pointwise::Function function, Floats x) {
  if (function == Pointwise::Function::kIdentity) return x;
  if (function == Pointwise::Function::kSigmoid) return Sigmoid(x);
  if (function == Pointwise::Function::kSilu) return x * Sigmoid(x);
  const Floats one = hn::Set(kF32, 1.0F);
  const Floats small = ExpNonPositive(hn::Abs(x) * hn::Set(kF32, -2.0F));
  return hn::CopySignToAbs((one - small) / (one + small), x);
}

void ApplyPointwise(const Pointwise& f, const float* x, const float* factors, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats value = Apply(f.function, LoadSome(x + i, count - i) * hn::Set(kF32, f.in_scale)) *
                         hn::Set(kF32, f.out_scale);
    StoreSome(factors == nullptr ? value : value * LoadSome(factors + i, count - i), out + i, count - i);
  }
}

RowKernels Table() {
  return {Widen,   Narrow,   WidenFp8,       NarrowFp8, Stage,      Accumulate,
          RmsNorm, Activate, ApplyPointwise, Dot,       MultiplyAdd};
}

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
RowKernels GetRowKernels(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
