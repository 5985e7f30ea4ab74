// The kernels of dispatch and combine on the host: copies, weighted sums and FP8 quantisation of rows.

#include <hwy/cache_control.h>

#include "ops/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/wire_kernels.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

// The prefetch distance. Rows are often in another core's cache, from where lines come slowly unless many are
// asked for at once.
constexpr int kPrefetchBytes = 1024;

void Copy(const void* source, std::int64_t bytes, void* target) {
  const auto* from = static_cast<const std::uint8_t*>(source);
  auto* to = static_cast<std::uint8_t*>(target);
  std::int64_t done = 0;
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  const hn::FixedTag<std::uint8_t, 32> tag;
  for (; done + 64 <= bytes; done += 64) {
    __builtin_prefetch(from + done + kPrefetchBytes);
    hn::StoreU(hn::LoadU(tag, from + done), tag, to + done);
    hn::StoreU(hn::LoadU(tag, from + done + 32), tag, to + done + 32);
  }
#endif
  if (done < bytes) std::memcpy(to + done, from + done, bytes - done);
}

void Stream(const void* source, std::int64_t bytes, void* target) {
  const auto* from = static_cast<const std::uint8_t*>(source);
  auto* to = static_cast<std::uint8_t*>(target);
  std::int64_t done = 0;
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  constexpr std::int64_t kWorthAFence = 2048;
  if (bytes >= kWorthAFence) {
    const hn::FixedTag<std::uint8_t, 32> tag;
    done = -reinterpret_cast<std::intptr_t>(to) & 63;
    Copy(from, done, to);
    for (; done + 64 <= bytes; done += 64) {
      hn::Stream(hn::LoadU(tag, from + done), tag, to + done);
      hn::Stream(hn::LoadU(tag, from + done + 32), tag, to + done + 32);
    }
    hwy::FlushStream();
  }
#endif
  Copy(from + done, bytes - done, to + done);
}

// Computes kVectors vectors of the weighted sum, from column `first` on. `cols` is the number of columns to
// load and store in each vector, and less than kLanes only at the end of a row.
template <class Type, int kVectors>
HWY_INLINE void SumColumns(const void* const* rows, const float* weights, int count, int first, int cols,
                           void* out) {
  using Stored = typename Type::Stored;
  Floats sums[kVectors];
  MOIETY_UNROLL for (Floats& sum : sums) sum = hn::Zero(kF32);
  for (int i = 0; i < count; ++i) {
    const Stored* row = static_cast<const Stored*>(rows[i]) + first;
    MOIETY_UNROLL for (std::size_t line = 0; line < kVectors * kLanes * sizeof(Stored); line += 64) {
      __builtin_prefetch(reinterpret_cast<const std::byte*>(row) + line + kPrefetchBytes);
    }
    const Floats weight = hn::Set(kF32, weights[i]);
    MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] =
        hn::MulAdd(Type::Load(row + v * kLanes, cols), weight, sums[v]);
  }
  MOIETY_UNROLL for (int v = 0; v < kVectors; ++v) {
    StoreSome(Type::Round(sums[v]), static_cast<Stored*>(out) + first + v * kLanes, cols);
  }
}

template <class Type>
void WeightedSumOf(const void* const* rows, const float* weights, int count, int cols, void* out) {
  constexpr int kVectors = 8;
  int first = 0;
  for (; first + kVectors * kLanes <= cols; first += kVectors * kLanes) {
    SumColumns<Type, kVectors>(rows, weights, count, first, kLanes, out);
  }
  for (; first < cols; first += kLanes) SumColumns<Type, 1>(rows, weights, count, first, cols - first, out);
}

void WeightedSum(const void* const* rows, const float* weights, int count, DType dtype, int cols, void* out) {
  if (dtype == DType::kF32) return WeightedSumOf<F32>(rows, weights, count, cols, out);
  if (dtype == DType::kF16) return WeightedSumOf<F16>(rows, weights, count, cols, out);
  WeightedSumOf<BF16>(rows, weights, count, cols, out);
}

template <class Type>
void QuantizeFp8Of(const void* row, int cols, bool power_of_two, std::uint8_t* codes, float* scales) {
  for (int first = 0; first < cols; first += kScaledCols) {
    const auto* source = static_cast<const typename Type::Stored*>(row) + first;
    const int count = std::min(kScaledCols, cols - first);
    HWY_ALIGN float values[kScaledCols];
    for (int i = 0; i < count; i += kLanes) hn::Store(Type::Load(source + i, count - i), kF32, values + i);
    const float largest = std::max(LargestMagnitude(values, RoundUp(count, kLanes)), 1e-4F);
    float scale = largest * (1.0F / 448);
    if (power_of_two && std::isfinite(scale)) {
      scale = std::bit_cast<float>((std::bit_cast<std::uint32_t>(scale) + 0x7FFFFF) & 0x7F800000);
    }
    *scales++ = scale;
    const Floats gain = hn::Set(kF32, power_of_two ? 1 / scale : 448 / largest);
    for (int i = 0; i < count; i += kLanes)
      StoreSome(RoundToE4M3(LoadFloats(values + i) * gain), codes + first + i, count - i);
  }
}

void QuantizeFp8(const void* row, DType dtype, int cols, bool power_of_two, std::uint8_t* codes,
                 float* scales) {
  if (dtype == DType::kF32) return QuantizeFp8Of<F32>(row, cols, power_of_two, codes, scales);
  if (dtype == DType::kF16) return QuantizeFp8Of<F16>(row, cols, power_of_two, codes, scales);
  QuantizeFp8Of<BF16>(row, cols, power_of_two, codes, scales);
}

WireKernels Table() { return {Copy, Stream, WeightedSum, QuantizeFp8}; }

}  // namespace
}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {
WireKernels GetWireKernels(Isa isa) { return MOIETY_CALL_FOR(isa, Table); }
}  // namespace moiety::cpu
#endif
