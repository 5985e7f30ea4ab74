// The kernels that advance a state: the short convolution, the delta rule with its decays, and pooling.

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/recurrent_kernels.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "ops/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

void Convolve(std::span<const float* const> inputs, FloatRows taps, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    Floats sum = hn::Zero(kF32);
    for (int tap = 0; tap < Count(inputs); ++tap)
      sum = hn::MulAdd(LoadSome(inputs[tap] + i, count - i), LoadSome(taps[tap] + i, count - i), sum);
    StoreSome(sum * Sigmoid(sum), out + i, count - i);
  }
}

// Returns ln(1 + e^x) as max(x, 0) + ln(1 + u), with u = e^-|x| and ln(1 + u) = 2 atanh(u / (2 + u)).
HWY_INLINE Floats Softplus(Floats x) {
  const Floats small = ExpNonPositive(hn::Neg(hn::Abs(x)));
  const Floats ratio = small / (hn::Set(kF32, 2.0F) + small);
  Floats series = hn::Set(kF32, 2.0F / 15);
  for (const float term : {2.0F / 13, 2.0F / 11, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2.0F})
    series = hn::MulAdd(series, ratio * ratio, hn::Set(kF32, term));
  return hn::MulAdd(series, ratio, hn::IfThenZeroElse(hn::Lt(x, hn::Zero(kF32)), x));
}

void Decays(const DecayWeights& weights, int count, float* logits) {
  // A decay below e^-40 leaves no trace in a sum. Making it 0 keeps slow subnormals out of the state.
  const Floats least = hn::Set(kF32, -40.0F);
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = LoadSome(logits + i, count - i) + LoadSome(weights.bias.address<float>() + i, count - i);
    const Floats rate = LoadSome(weights.rates.address<float>() + i, count - i);
    const Floats exponent = weights.lower_bound ? hn::Set(kF32, *weights.lower_bound) * Sigmoid(rate * x)
                                                : hn::Neg(rate) * Softplus(x);
    StoreSome(hn::IfThenZeroElse(hn::Lt(exponent, least), ExpNonPositive(exponent)), logits + i, count - i);
  }
}

constexpr int kStripCols = DeltaInputs::kStripCols;
// The vectors of a strip that advance together. Each has two sums, so two already keep the FMA units busy.
constexpr int kDeltaVectors = kLanes == 16 ? 2 : 4;

// Advances the strip's columns from `col` on. A lane is one value column, and sums over the key columns in
// order. Each pass over the state finishes one row and begins the next, so the state is read once per row.
template <bool kDecaysByCol>
void AdvanceCols(const DeltaStrip& strip, int col) {
  const auto at = [=](int key_col, int v) { return key_col * kStripCols + col + v * kLanes; };
  const int key_cols = strip.key_cols;
  float* HWY_RESTRICT const work = strip.work;
  Floats recalled[kDeltaVectors];
  // Begins a token: decays row `i` of the state, and adds what the token's key recalls from it.
  const auto begin = [&](const float* decays, const float* key, int i, const Floats* state) HWY_ATTR {
    const Floats decay = hn::Set(kF32, decays[kDecaysByCol ? i : 0]);
    MOIETY_UNROLL for (int v = 0; v < kDeltaVectors; ++v) {
      const Floats decayed = state[v] * decay;
      recalled[v] = hn::MulAdd(hn::Set(kF32, key[i]), decayed, recalled[v]);
      hn::Store(decayed, kF32, work + at(i, v));
    }
  };

  Floats state[kDeltaVectors];
  MOIETY_UNROLL for (Floats& sum : recalled) sum = hn::Zero(kF32);
  for (int i = 0; i < key_cols; ++i) {
    MOIETY_UNROLL for (int v = 0; v < kDeltaVectors; ++v) state[v] = hn::Load(kF32, strip.source + at(i, v));
    begin(strip.decays[0], strip.keys[0], i, state);
  }
  for (int row = 0; row < strip.rows; ++row) {
    Floats deltas[kDeltaVectors];
    Floats outputs[kDeltaVectors];
    MOIETY_UNROLL for (int v = 0; v < kDeltaVectors; ++v) {
      const Floats value = LoadSome(strip.values[row] + col + v * kLanes, strip.cols - col - v * kLanes);
      deltas[v] = (value - recalled[v]) * hn::Set(kF32, *strip.betas[row]);
      recalled[v] = outputs[v] = hn::Zero(kF32);
    }
    const float* HWY_RESTRICT const key = strip.keys[row];
    const float* HWY_RESTRICT const query = strip.queries[row];
    const auto finish = [&](int i) HWY_ATTR {
      MOIETY_UNROLL for (int v = 0; v < kDeltaVectors; ++v) {
        state[v] = hn::MulAdd(hn::Set(kF32, key[i]), deltas[v], hn::Load(kF32, work + at(i, v)));
        outputs[v] = hn::MulAdd(hn::Set(kF32, query[i]), state[v], outputs[v]);
      }
    };
    if (row + 1 < strip.rows) {
      const float* HWY_RESTRICT const next_decays = strip.decays[row + 1];
      const float* HWY_RESTRICT const next_key = strip.keys[row + 1];
      // The rows are far apart, so the hardware does not fetch them ahead.
      const int ahead = std::min(row + 2, strip.rows - 1);
      for (int i = 0; i < strip.cols; i += 16) __builtin_prefetch(strip.values[ahead] + i);
      __builtin_prefetch(strip.betas[ahead]);
      for (int first = 0; first < key_cols; first += 16) {
        __builtin_prefetch(strip.keys[ahead] + first);
        __builtin_prefetch(strip.queries[ahead] + first);
        __builtin_prefetch(strip.decays[ahead] + (kDecaysByCol ? first : 0));
        for (int i = first; i < std::min(first + 16, key_cols); ++i) {
          finish(i);
          begin(next_decays, next_key, i, state);
        }
      }
    } else {
      // Non-temporal stores spare reading the target, which would be a third of a decode step's traffic here.
      float* const target = strip.target;
      for (int i = 0; i < key_cols; ++i) {
        finish(i);
        MOIETY_UNROLL for (int v = 0; v < kDeltaVectors; ++v) hn::Stream(state[v], kF32, target + at(i, v));
      }
    }
    MOIETY_UNROLL for (int v = 0; v < kDeltaVectors; ++v)
        StoreSome(outputs[v], strip.out[row] + col + v * kLanes, strip.cols - col - v * kLanes);
  }
}

void DeltaRule(const DeltaStrip& strip) {
  for (int col = 0; col < strip.cols; col += kDeltaVectors * kLanes)
    strip.decays_by_col ? AdvanceCols<true>(strip, col) : AdvanceCols<false>(strip, col);
  hwy::FlushStream();
}

void Pool(const float* values, const float* logits, const float* bias, int count, FloatRows softmax) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats logit =
        logits == nullptr ? hn::Zero(kF32) : LoadSome(logits + i, count - i) + LoadSome(bias + i, count - i);
    const Floats sum = LoadFloats(softmax[1] + i);
    const Floats before = hn::IfThenElse(hn::Eq(sum, hn::Zero(kF32)), logit, LoadFloats(softmax[0] + i));
    const Floats largest = hn::Max(before, logit);
    const Floats kept = ExpNonPositive(before - largest);
    const Floats weight = ExpNonPositive(logit - largest);
    hn::StoreU(largest, kF32, softmax[0] + i);
    hn::StoreU(hn::MulAdd(sum, kept, weight), kF32, softmax[1] + i);
    hn::StoreU(hn::MulAdd(LoadSome(values + i, count - i), weight, LoadFloats(softmax[2] + i) * kept), kF32,
               softmax[2] + i);
  }
}

RecurrentKernels Table() { return {Convolve, Decays, DeltaRule, Pool}; }

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
RecurrentKernels GetRecurrentKernels(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
