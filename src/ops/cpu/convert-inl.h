// Vector conversions between fp32 and the narrower types of rows.
#if defined(MOIETY_CONVERT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOIETY_CONVERT_INL_H
#undef MOIETY_CONVERT_INL_H
#else
#define MOIETY_CONVERT_INL_H
#endif

#include "base/dtype.h"
#include "ops/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {

// The smallest quantisation scale. Its inverse is finite, with room to spare.
inline constexpr float kLeastScale = 0x1p-120F;
// A constant that, added to a float, rounds it to an integer (ties to even) and leaves that in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

HWY_INLINE Ints RoundToInts(Floats values) {
  return hn::BitCast(kAs<std::int32_t>,
                     AsWords(values + hn::Set(kF32, kRounder)) - AsWords(hn::Set(kF32, kRounder)));
}

// Rounds to nearest, ties to even.
HWY_INLINE auto RoundToBF16(Floats values) {
  constexpr auto kBits = kAs<std::uint32_t>;
  // A NaN's payload could carry into its sign, so it is replaced first.
  const auto bits = hn::BitCast(kBits, hn::IfThenElse(hn::Eq(values, values), values, hn::Set(kF32, NAN)));
  const auto half_step = hn::Set(kBits, 0x7FFF) + (hn::ShiftRight<16>(bits) & hn::Set(kBits, 1));
  return hn::DemoteTo(kAs<std::uint16_t>,
                      hn::BitCast(kAs<std::int32_t>, hn::ShiftRight<16>(bits + half_step)));
}

// F32, BF16 and F16 are the traits of a row's type: how it is stored, loaded as fp32, and rounded from fp32.
struct F32 {
  using Stored = float;
  static HWY_INLINE Floats Load(const float* source, int count) { return LoadSome(source, count); }
  static HWY_INLINE Floats Round(Floats values) { return values; }
};

struct BF16 {
  using Stored = std::uint16_t;
  static HWY_INLINE Floats Load(const Stored* source, int count) { return LoadSome(source, count); }
  static HWY_INLINE auto Round(Floats values) { return RoundToBF16(values); }
};

struct F16 {
#if HWY_TARGET != HWY_SCALAR
  using Stored = hwy::float16_t;
  static HWY_INLINE Floats Load(const Stored* source, int count) { return LoadSome(source, count); }
  static HWY_INLINE auto Round(Floats values) { return hn::DemoteTo(kAs<Stored>, values); }
#else
  // Highway's portable conversions truncate, and do not handle infinity.
  using Stored = std::uint16_t;
  static HWY_INLINE Floats Load(const Stored* source, int count) {
    float values[kLanes] = {};
    std::transform(source, source + std::min(count, kLanes), values, FromF16);
    return LoadFloats(values);
  }
  static HWY_INLINE auto Round(Floats vector) {
    float values[kLanes];
    Stored rounded[kLanes];
    hn::StoreU(vector, kF32, values);
    std::transform(values, values + kLanes, rounded, ToF16);
    return hn::LoadU(kAs<Stored>, rounded);
  }
#endif
};

// Returns the E4M3 code of each value. Rounds to nearest, ties to even, and saturates at 448.
HWY_INLINE Ints E4M3Codes(Floats values) {
  constexpr auto kInts = kAs<std::int32_t>;
  const Floats magnitude = hn::Abs(values);
  const Ints bits = hn::BitCast(kInts, hn::Min(magnitude, hn::Set(kF32, 448.0F)));
  const Ints half_step = hn::Set(kInts, 0x7FFFF) + (hn::ShiftRight<20>(bits) & hn::Set(kInts, 1));
  const Ints normal = hn::ShiftRight<20>(bits + half_step) - hn::Set(kInts, (127 - 7) << 3);
  // Next to 2^14, floats are 2^-9 apart, as the subnormal codes are.
  const Floats shifter = hn::Set(kF32, 0x1p14F);
  const Ints subnormal = hn::BitCast(kInts, magnitude + shifter) - hn::BitCast(kInts, shifter);
  Ints code =
      hn::IfThenElse(hn::RebindMask(kInts, hn::Lt(magnitude, hn::Set(kF32, 0x1p-6F))), subnormal, normal);
  code = hn::IfThenElse(hn::RebindMask(kInts, hn::Eq(values, values)), code, hn::Set(kInts, 0x7F));
  return code | (hn::ShiftRight<24>(hn::BitCast(kInts, values)) & hn::Set(kInts, 0x80));
}
HWY_INLINE auto RoundToE4M3(Floats values) { return hn::DemoteTo(kAs<std::uint8_t>, E4M3Codes(values)); }

template <class T>
HWY_INLINE Ints LoadSomeBytes(const T* source, int count) {
  T padded[kLanes] = {};
  if (HWY_UNLIKELY(count < kLanes))
    source = static_cast<const T*>(std::memcpy(padded, source, std::max(count, 0)));
  return hn::PromoteTo(kAs<std::int32_t>, hn::LoadU(kAs<T>, source));
}

// Returns 1/256 of each sign-extended E4M3 code's value. Goes through an F16, which holds every finite one.
HWY_INLINE Floats E4M3Over256(Ints codes) {
  const Words bits = hn::ShiftLeft<7>(AsWords(codes)) & hn::Set(kWords, 0xBF80);
  return hn::PromoteTo(kF32, hn::BitCast(kAs<hwy::float16_t>, hn::TruncateTo(kAs<std::uint16_t>, bits)));
}

inline void WidenFp8(const void* source, int count, float scale, float* values) {
  const auto* codes = static_cast<const std::int8_t*>(source);
  for (int i = 0; i < count; i += kLanes) {
    StoreSome(E4M3Over256(LoadSomeBytes(codes + i, count - i)) * hn::Set(kF32, 256 * scale), values + i,
              count - i);
  }
}

template <class Type>
inline void WidenFrom(const void* source, int count, float* target) {
  const auto* values = static_cast<const typename Type::Stored*>(source);
  std::int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    hn::StoreU(Type::Load(values + i, kLanes), kF32, target + i);
    hn::StoreU(Type::Load(values + i + kLanes, kLanes), kF32, target + i + kLanes);
  }
  for (; i < count; i += kLanes) StoreSome(Type::Load(values + i, count - i), target + i, count - i);
}

}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
