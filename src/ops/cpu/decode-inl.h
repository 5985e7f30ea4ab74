// Decoders, which turn the packed words of each float encoding into the
// operands of a dot product. A decoder has:
//
//   kEncoding, kInput   the encoding of the weights, and the type of the inputs
//   Part<p>             the operand that multiplies the p-th word of inputs for a line's columns
//   kGain               what the sum is to be multiplied by, besides the scales
#if defined(MOIETY_DECODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOIETY_DECODE_INL_H
#undef MOIETY_DECODE_INL_H
#else
#define MOIETY_DECODE_INL_H
#endif

#include <array>

#include "ops/cpu/dot-inl.h"
#include "ops/matrix.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {

// The base of every decoder, with the defaults of its constants.
template <Encoding kFrom, InputType kTo>
struct Decoder {
  static constexpr Encoding kEncoding = kFrom;
  static constexpr InputType kInput = kTo;
  static constexpr int kParts = 8 * ValueBytes(kTo) / BitsOf(kFrom);
  static constexpr float kGain = 1;
};

// Moves bit kFrom of each lane to kTo.
template <int kFrom, int kTo>
HWY_INLINE Words MoveBit(Words words) {
  if constexpr (kFrom > kTo) return hn::ShiftRight<kFrom - kTo>(words);
  if constexpr (kFrom < kTo) return hn::ShiftLeft<kTo - kFrom>(words);
  return words;
}

HWY_INLINE Words Masked(Words words, std::uint32_t mask) { return words & hn::Set(kWords, mask); }
HWY_INLINE auto LowHalves(Words words) { return hn::TruncateTo(kAs<std::uint16_t>, words); }

template <class Halves>
HWY_INLINE Words WidenF16(Halves halves) {
  return AsWords(hn::PromoteTo(kF32, hn::BitCast(kAs<hwy::float16_t>, halves)));
}

// With fp32 inputs, every encoding is widened exactly.

struct F32ToFloat : Decoder<Encoding::kF32, InputType::kF32> {
  template <int>
  static HWY_INLINE Words Part(Words words) {
    return words;
  }
};

struct F16ToFloat : Decoder<Encoding::kF16, InputType::kF32> {
  template <int kPart>
  static HWY_INLINE Words Part(Words words) {
    return WidenF16(LowHalves(MoveBit<16 * kPart, 0>(words)));
  }
};

struct BF16ToFloat : Decoder<Encoding::kBF16, InputType::kF32> {
  template <int kPart>
  static HWY_INLINE Words Part(Words words) {
    return kPart == 0 ? hn::ShiftLeft<16>(words) : Masked(words, 0xFFFF0000);
  }
};

// The FP8 decoder for fp32 inputs. It moves the sign, exponent and mantissa into an F16, which is exact for
// every finite code, subnormals included.
struct Fp8ToFloat : Decoder<Encoding::kFp8, InputType::kF32> {
  static constexpr float kGain = 0x1p8F;

  template <int kPart>
  static HWY_INLINE Words Part(Words words) {
    constexpr auto kHalves = kAs<std::int16_t>;
    const auto high_bytes = hn::BitCast(kHalves, LowHalves(MoveBit<8 * kPart, 8>(words)));
    return WidenF16(hn::ShiftRight<1>(high_bytes) & hn::Set(kHalves, static_cast<std::int16_t>(0xBF80)));
  }
};

#if HWY_TARGET != HWY_SCALAR

// Returns table[byte] for each byte of `indices`, or 0 for a byte with its top bit set. Each 16 bytes of
// `table` are a table of their own.
HWY_INLINE Words LookUp16(Words table, Words indices) {
  const hn::Repartition<std::uint8_t, FloatTag> bytes;
  return AsWords(hn::TableLookupBytesOr0(hn::BitCast(bytes, table), hn::BitCast(bytes, indices)));
}

HWY_INLINE Words Repeated(const std::array<std::uint8_t, 16>& bytes) {
  return AsWords(hn::LoadDup128(hn::Repartition<std::uint8_t, FloatTag>(), bytes.data()));
}

#endif

#if HWY_TARGET == HWY_AVX3

struct BF16ToBF16 : Decoder<Encoding::kBF16, InputType::kBF16> {
  template <int>
  static HWY_INLINE Words Part(Words words) {
    return words;
  }
};

// The FP8 decoder for BF16 inputs. It looks up each of the BF16's two bytes in a table, since the dot product
// would flush shifted subnormals to zero.
struct Fp8ToBF16 : Decoder<Encoding::kFp8, InputType::kBF16> {
  static constexpr std::array<std::uint8_t, 128> TableOfByte(int byte) {
    std::array<std::uint8_t, 128> table{};
    for (int code = 1; code < 128; ++code) {
      const auto subnormal = std::bit_cast<std::int32_t>(static_cast<float>(code) * 0x1p-9F) >> 16;
      table[code] = static_cast<std::uint8_t>((code < 8 ? subnormal : (code << 4) + (120 << 7)) >> 8 * byte);
    }
    return table;
  }

  template <int kPart>
  static HWY_INLINE Words Part(Words words) {
    alignas(64) static constexpr std::array kLow = TableOfByte(0);
    alignas(64) static constexpr std::array kHigh = TableOfByte(1);
    alignas(16) static constexpr std::array<std::uint8_t, 16> kFirstPairsFirst = {0, 1, 4, 5, 8,  9,  12, 13,
                                                                                  2, 3, 6, 7, 10, 11, 14, 15};
    const Words codes = LookUp16(words, Repeated(kFirstPairsFirst));
    const Words low = LookUp128(kLow.data(), codes);
    const Words high = hn::OrAnd(LookUp128(kHigh.data(), codes), codes, hn::Set(kWords, 0x80808080));
    return {kPart == 0 ? _mm512_unpacklo_epi8(low.raw, high.raw) : _mm512_unpackhi_epi8(low.raw, high.raw)};
  }
};

#endif

}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
