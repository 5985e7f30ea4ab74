// Transpositions in registers.
#if defined(MOIETY_SHUFFLE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOIETY_SHUFFLE_INL_H
#undef MOIETY_SHUFFLE_INL_H
#else
#define MOIETY_SHUFFLE_INL_H
#endif

#include <array>

#include "ops/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_SCALAR

HWY_INLINE void Transpose(Words (&)[kLanes]) {}

template <int kRows>
HWY_INLINE void Interleave(Words* rows) {
  constexpr int kBits = 32 / kRows;
  std::uint32_t words[kRows] = {};
  for (int i = 0; i < kRows * kRows; ++i)
    words[i / kRows] |= (hn::GetLane(rows[i % kRows]) >> i / kRows * kBits & ~0U >> (32 - kBits))
                        << i % kRows * kBits;
  for (int i = 0; i < kRows; ++i) rows[i] = hn::Set(kWords, words[i]);
}

#else

inline constexpr int kBlocks = kLanes / 4;  // Of 16 bytes, which most shuffles cannot leave.

// Within each block, interleaves the elements of two vectors. `first` gets the lower halves.
template <class Element>
HWY_INLINE void Zip(Words& first, Words& second) {
  const hn::Repartition<Element, FloatTag> tag;
  const auto a = hn::BitCast(tag, first);
  const auto b = hn::BitCast(tag, second);
  first = AsWords(hn::InterleaveLower(tag, a, b));
  second = AsWords(hn::InterleaveUpper(tag, a, b));
}

// Within each block, transposes four rows of four elements, or of four runs of them.
template <class Element, class Pair>
HWY_INLINE void ZipFour(Words* rows) {
  Zip<Element>(rows[0], rows[1]);
  Zip<Element>(rows[2], rows[3]);
  Zip<Pair>(rows[0], rows[2]);
  Zip<Pair>(rows[1], rows[3]);
  const Words second = rows[2];
  rows[2] = rows[1];
  rows[1] = second;
}

// Gives `first` the even blocks of both vectors, and `second` the odd ones.
HWY_INLINE void UnzipBlocks([[maybe_unused]] Words& first, [[maybe_unused]] Words& second) {
#if HWY_TARGET == HWY_AVX3
  const Words even{_mm512_shuffle_i32x4(first.raw, second.raw, 0x88)};
  second.raw = _mm512_shuffle_i32x4(first.raw, second.raw, 0xDD);
  first = even;
#elif HWY_TARGET == HWY_AVX2
  const Words even = hn::ConcatLowerLower(kWords, second, first);
  second = hn::ConcatUpperUpper(kWords, second, first);
  first = even;
#endif
}

// Transposes a square of words.
HWY_INLINE void Transpose(Words (&rows)[kLanes]) {
  MOIETY_UNROLL for (int i = 0; i < kLanes; i += 4) ZipFour<std::uint32_t, std::uint64_t>(rows + i);
  MOIETY_UNROLL for (int distance = 4; distance < kLanes; distance *= 2) {
    MOIETY_UNROLL for (int i = 0; i < kLanes; ++i) {
      if ((i & distance) == 0) UnzipBlocks(rows[i], rows[i | distance]);
    }
  }
}

// Turns kRows vectors, of elements of which kRows fill a word, into as many with a word for each column.
template <int kRows>
HWY_INLINE void Interleave(Words* rows) {
  if constexpr (kRows > 1 && kBlocks > 1) {
    // First brings into each block the columns that it is to have in each result.
    static constexpr std::array kOrder = [] {
      constexpr int kRun = 4 / kRows;
      std::array<std::int32_t, kLanes> order{};
      for (int i = 0; i < kLanes; ++i) order[i] = (i % 4 / kRun * kBlocks + i / 4) * kRun + i % kRun;
      return order;
    }();
    const auto order = hn::SetTableIndices(kWords, kOrder.data());
    MOIETY_UNROLL for (int i = 0; i < kRows; ++i) rows[i] = hn::TableLookupLanes(rows[i], order);
  }
  if constexpr (kRows == 2) Zip<std::uint16_t>(rows[0], rows[1]);
  if constexpr (kRows == 4) ZipFour<std::uint8_t, std::uint16_t>(rows);
}

#endif

}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
