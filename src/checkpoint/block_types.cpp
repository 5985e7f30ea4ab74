// The fields of each GGUF block type. The types and their names are ggml's.

#include "checkpoint/block_types.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

#include "checkpoint/block_grids.h"

namespace moiety {
namespace {

using Bytes = const std::uint8_t*;

constexpr int kPrefetchBytes = 4096;

template <class T>
T Load(Bytes bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

float Half(Bytes bytes) { return FromF16(Load<std::uint16_t>(bytes)); }

// Spreads `bytes` bytes into codes of kBits. Within each run of kRun bytes, the lowest bits of every byte
// come first, then the next ones. With kShift, they are the top bits of codes that have their others already.
template <int kBits, int kRun, int kShift = 0>
void Spread(Bytes __restrict source, int bytes, std::uint8_t* __restrict codes) {
  // Vectors are spelled out, since compilers leave such short loops scalar.
  using SixteenBytes = std::uint8_t __attribute__((vector_size(16)));
  using Unit = std::conditional_t<kRun % 16 == 0, SixteenBytes, std::uint8_t>;
  constexpr std::uint8_t kMask = (1 << kBits) - 1;
  for (Bytes run = source; run < source + bytes; run += kRun) {
#pragma GCC unroll 8
    for (int bit = 0; bit < 8; bit += kBits, codes += kRun) {
#pragma GCC unroll 8
      for (std::size_t i = 0; i < kRun; i += sizeof(Unit)) {
        Unit spread = (Load<Unit>(run + i) >> bit & kMask) << kShift;
        if (kShift > 0) spread |= Load<Unit>(codes + i);
        std::memcpy(codes + i, &spread, sizeof(Unit));
      }
    }
  }
}

// Returns a byte for each of eight bits, which is 0 or 1.
std::uint64_t ByteForEachBit(unsigned bits) {
  constexpr std::uint64_t kOnes = 0x0101010101010101;
  return (((bits & 0xFF) * kOnes & 0x8040201008040201) + 0x7F * kOnes) >> 7 & kOnes;
}

void StoreEight(std::uint64_t eight, std::uint8_t* codes) { std::memcpy(codes, &eight, sizeof(eight)); }

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL.
template <int kBits, bool kHasMin>
void UnpackNibbles(Bytes block, const CodedRow& group) {
  *group.scales = Half(block);
  if (kHasMin) *group.mins = Half(block + 2);
  const Bytes fifth_bits = block + (kHasMin ? 4 : 2);
  Spread<4, 16>(fifth_bits + (kBits == 5 ? 4 : 0), 16, group.codes);
  for (int i = 0; i < 4 && kBits == 5; ++i)
    StoreEight(Load<std::uint64_t>(group.codes + 8 * i) | ByteForEachBit(fifth_bits[i]) << 4,
               group.codes + 8 * i);
}

void UnpackQ8(Bytes block, const CodedRow& group) {
  *group.scales = Half(block);
  for (int i = 0; i < 32; i += 8)
    StoreEight(Load<std::uint64_t>(block + 2 + i) ^ 0x8080808080808080, group.codes + i);
}

void UnpackMxfp4(Bytes block, const CodedRow& group) {
  *group.scales = FromF8E8M0(block[0]);
  Spread<4, 16>(block + 1, 16, group.codes);
}

void UnpackQ2K(Bytes block, const CodedRow& group) {
  std::copy_n(block, 16, group.sub_scales);
  Spread<2, 32>(block + 16, 64, group.codes);
  *group.scales = Half(block + 80);
  *group.mins = -Half(block + 82);
}

void UnpackQ3K(Bytes block, const CodedRow& group) {
  Spread<2, 32>(block + 32, 64, group.codes);
  Spread<1, 32, 2>(block, 32, group.codes);
  Spread<4, 8>(block + 96, 8, group.sub_scales);
  Spread<2, 4, 4>(block + 104, 4, group.sub_scales);
  for (int i = 0; i < 16; ++i) group.sub_scales[i] -= 32;
  *group.scales = Half(block + 108);
}

// Q4_K and Q5_K.
template <int kBits>
void UnpackKWithMins(Bytes block, const CodedRow& group) {
  *group.scales = Half(block);
  *group.mins = -Half(block + 2);
  // The first four factors of each kind have bytes of their own, whose top bits complete the other four.
  const auto factors = [](std::uint64_t first, std::uint64_t nibbles) {
    return (first & 0x3F3F3F3F) | ((nibbles & 0x0F0F0F0F) | (first >> 2 & 0x30303030)) << 32;
  };
  const auto nibbles = Load<std::uint32_t>(block + 12);
  StoreEight(factors(Load<std::uint32_t>(block + 4), nibbles), group.sub_scales);
  StoreEight(factors(Load<std::uint32_t>(block + 8), nibbles >> 4), group.sub_mins);
  Spread<4, 32>(block + (kBits == 5 ? 48 : 16), 128, group.codes);
  if (kBits == 5) Spread<1, 32, 4>(block + 16, 32, group.codes);
}

void UnpackQ6K(Bytes block, const CodedRow& group) {
  Spread<4, 64>(block, 128, group.codes);
  Spread<2, 32, 4>(block + 128, 64, group.codes);
  std::copy_n(block + 192, 16, group.sub_scales);
  *group.scales = Half(block + 208);
}

void UnpackIq4Xs(Bytes block, const CodedRow& group) {
  *group.scales = Half(block);
  Spread<4, 1>(block + 4, 4, group.sub_scales);
  Spread<2, 1, 4>(block + 2, 2, group.sub_scales);
  for (int i = 0; i < 8; ++i) group.sub_scales[i] -= 32;
  Spread<4, 16>(block + 8, 128, group.codes);
}

// The types below index a grid for each 8 weights, or two for IQ3. `eight` counts those in a block.

// Returns the codes of a grid's entry of eight digits of 2 bits, or of two entries of four digits of 4 bits.
std::uint64_t DigitsOf(std::uint64_t entry) {
  entry = (entry | entry << 24) & 0x000000FF000000FF;
  entry = (entry | entry << 12) & 0x000F000F000F000F;
  return (entry | entry << 6) & 0x0303030303030303;
}
std::uint64_t DigitsOf(std::uint64_t first, std::uint64_t second) {
  std::uint64_t entries = first | second << 32;
  entries = (entries | entries << 8) & 0x00FF00FF00FF00FF;
  return (entries | entries << 4) & 0x0F0F0F0F0F0F0F0F;
}

// Returns eight signs from the lowest seven bits. The last makes the number of negative ones even.
unsigned WithParity(unsigned signs) { return (signs & 127) | (std::popcount(signs & 127) & 1) << 7; }

std::uint8_t OddFactor(unsigned stored) { return static_cast<std::uint8_t>(2 * stored + 1); }

void UnpackOddNibbles(Bytes nibbles, int count, std::uint8_t* factors) {
  for (int i = 0; i < count; ++i) factors[i] = OddFactor(nibbles[i / 2] >> i % 2 * 4 & 15);
}

void UnpackIq2Xxs(Bytes block, const CodedRow& group) {
  *group.scales = Half(block);
  for (int eight = 0; eight < 32; ++eight) {
    const Bytes subgroup = block + 2 + eight / 4 * 8;
    const auto rest = Load<std::uint32_t>(subgroup + 4);
    group.sub_scales[eight / 4] = OddFactor(rest >> 28);
    StoreEight(DigitsOf(kIq2XxsGrid[subgroup[eight % 4]]) | ByteForEachBit(WithParity(rest >> eight % 4 * 7))
                                                                << 2,
               group.codes + 8 * eight);
  }
}

void UnpackIq2Xs(Bytes block, const CodedRow& group) {
  *group.scales = Half(block);
  UnpackOddNibbles(block + 66, 16, group.sub_scales);
  for (int eight = 0; eight < 32; ++eight) {
    const auto both = Load<std::uint16_t>(block + 2 + 2 * eight);
    StoreEight(DigitsOf(kIq2XsGrid[both & 511]) | ByteForEachBit(WithParity(both >> 9)) << 2,
               group.codes + 8 * eight);
  }
}

void UnpackIq2S(Bytes block, const CodedRow& group) {
  *group.scales = Half(block);
  UnpackOddNibbles(block + 74, 16, group.sub_scales);
  for (int eight = 0; eight < 32; ++eight) {
    const int index = block[2 + eight] | (block[66 + eight / 4] >> eight % 4 * 2 & 3) << 8;
    StoreEight(DigitsOf(kIq2SGrid[index]) | ByteForEachBit(block[34 + eight]) << 2, group.codes + 8 * eight);
  }
}

void UnpackIq3Xxs(Bytes block, const CodedRow& group) {
  *group.scales = Half(block);
  for (int eight = 0; eight < 32; ++eight) {
    const Bytes indices = block + 2 + 2 * eight;
    const auto rest = Load<std::uint32_t>(block + 66 + eight / 4 * 4);
    group.sub_scales[eight / 4] = OddFactor(rest >> 28);
    StoreEight(DigitsOf(kIq3XxsGrid[indices[0]], kIq3XxsGrid[indices[1]]) |
                   ByteForEachBit(WithParity(rest >> eight % 4 * 7)) << 3,
               group.codes + 8 * eight);
  }
}

void UnpackIq3S(Bytes block, const CodedRow& group) {
  *group.scales = Half(block);
  UnpackOddNibbles(block + 106, 8, group.sub_scales);
  const auto entry = [&](int i) { return kIq3SGrid[block[2 + i] | (block[66 + i / 8] >> i % 8 & 1) << 8]; };
  for (int eight = 0; eight < 32; ++eight) {
    StoreEight(DigitsOf(entry(2 * eight), entry(2 * eight + 1)) | ByteForEachBit(block[74 + eight]) << 3,
               group.codes + 8 * eight);
  }
}

std::uint64_t Iq1Codes(unsigned low_byte, unsigned high_bits, bool is_lowered) {
  return DigitsOf(kIq1Grid[low_byte | (high_bits & 7) << 8]) | (is_lowered ? 0x0404040404040404 : 0);
}

void UnpackIq1S(Bytes block, const CodedRow& group) {
  *group.scales = Half(block);
  for (int eight = 0; eight < 32; ++eight) {
    const auto rest = Load<std::uint16_t>(block + 34 + eight / 4 * 2);
    group.sub_scales[eight / 4] = OddFactor(rest >> 12 & 7);
    StoreEight(Iq1Codes(block[2 + eight], rest >> eight % 4 * 3, rest >= 0x8000), group.codes + 8 * eight);
  }
}

void UnpackIq1M(Bytes block, const CodedRow& group) {
  // Each of the last four words has four factors, and above them a quarter of the scale.
  unsigned scale = 0;
  for (int word = 0; word < 4; ++word) {
    const auto fields = Load<std::uint16_t>(block + 48 + 2 * word);
    for (int i = 0; i < 4; ++i) group.sub_scales[4 * word + i] = OddFactor(fields >> 3 * i & 7);
    scale |= fields >> 12 << 4 * word;
  }
  *group.scales = FromF16(static_cast<std::uint16_t>(scale));
  for (int eight = 0; eight < 32; ++eight) {
    const unsigned rest = block[32 + eight / 2] >> eight % 2 * 4;
    StoreEight(Iq1Codes(block[eight], rest, (rest & 8) != 0), group.codes + 8 * eight);
  }
}

// BlockType::unpack, from a function that takes one block apart. A call for each block would cost more than
// it.
template <void (&kUnpack)(Bytes, const CodedRow&)>
[[gnu::flatten]] void Each(const BlockType& type, Bytes blocks, int count, CodedRow row) {
  const std::int64_t bytes = type.bytes;
  const std::int64_t cols = type.cols;
  const std::int64_t subgroups = type.layout.subgroups_per_group();
  for (int i = 0; i < count; ++i) {
    // Blocks that a disk has written to memory are in no cache.
    for (int line = 0; line < bytes; line += kLineBytes)
      __builtin_prefetch(blocks + i * bytes + line + kPrefetchBytes);
    kUnpack(blocks + i * bytes, {row.codes + i * cols, row.scales + i, row.mins + i, nullptr,
                                 row.sub_scales + i * subgroups, row.sub_mins + i * subgroups});
  }
}

constexpr MatrixLayout Plain(Encoding encoding, bool has_mins = false, DType scale_type = DType::kF16) {
  return {.encoding = encoding, .group_cols = 32, .scale_type = scale_type, .has_mins = has_mins};
}

constexpr MatrixLayout Subdivided(Encoding encoding, int subgroup_cols, bool has_mins = false,
                                  SubScales factors = SubScales::kInt8) {
  return {.encoding = encoding,
          .group_cols = 256,
          .scale_type = DType::kF16,
          .has_mins = has_mins,
          .sub_scales = factors,
          .subgroup_cols = subgroup_cols};
}

constexpr bool kMins = true;

constexpr BlockType kBlockTypes[] = {
    {2, "Q4_0", 32, 18, Plain(Encoding::kInt4), Each<UnpackNibbles<4, false>>},
    {3, "Q4_1", 32, 20, Plain(Encoding::kInt4, kMins), Each<UnpackNibbles<4, kMins>>},
    {6, "Q5_0", 32, 22, Plain(Encoding::kInt5), Each<UnpackNibbles<5, false>>},
    {7, "Q5_1", 32, 24, Plain(Encoding::kInt5, kMins), Each<UnpackNibbles<5, kMins>>},
    {8, "Q8_0", 32, 34, Plain(Encoding::kInt8), Each<UnpackQ8>},
    {10, "Q2_K", 256, 84, Subdivided(Encoding::kInt2, 16, kMins, SubScales::kNibbles), Each<UnpackQ2K>},
    {11, "Q3_K", 256, 110, Subdivided(Encoding::kInt3, 16), Each<UnpackQ3K>},
    {12, "Q4_K", 256, 144, Subdivided(Encoding::kInt4, 32, kMins), Each<UnpackKWithMins<4>>},
    {13, "Q5_K", 256, 176, Subdivided(Encoding::kInt5, 32, kMins), Each<UnpackKWithMins<5>>},
    {14, "Q6_K", 256, 210, Subdivided(Encoding::kInt6, 16), Each<UnpackQ6K>},
    {16, "IQ2_XXS", 256, 66, Subdivided(Encoding::kIq2, 32), Each<UnpackIq2Xxs>},
    {17, "IQ2_XS", 256, 74, Subdivided(Encoding::kIq2, 16), Each<UnpackIq2Xs>},
    {18, "IQ3_XXS", 256, 98, Subdivided(Encoding::kIq3Xxs, 32), Each<UnpackIq3Xxs>},
    {19, "IQ1_S", 256, 50, Subdivided(Encoding::kIq1, 32), Each<UnpackIq1S>},
    {20, "IQ4_NL", 32, 18, Plain(Encoding::kIq4), Each<UnpackNibbles<4, false>>},
    {21, "IQ3_S", 256, 110, Subdivided(Encoding::kIq3S, 32), Each<UnpackIq3S>},
    {22, "IQ2_S", 256, 82, Subdivided(Encoding::kIq2, 16), Each<UnpackIq2S>},
    {23, "IQ4_XS", 256, 136, Subdivided(Encoding::kIq4, 32), Each<UnpackIq4Xs>},
    {29, "IQ1_M", 256, 56, Subdivided(Encoding::kIq1, 16), Each<UnpackIq1M>},
    {39, "MXFP4", 32, 17, Plain(Encoding::kFp4, !kMins, DType::kBF16), Each<UnpackMxfp4>},
};

}  // namespace

void BlockType::Dequantize(Bytes blocks, std::int64_t count, float* values) const {
  thread_local PanelRows rows;
  rows.Reset(layout.Sized(1, cols), 1);
  for (std::int64_t i = 0; i < count; ++i) {
    Unpack(blocks + i * bytes, 1, rows[0]);
    rows[0].Dequantize(layout, cols, values + i * cols);
  }
}

std::span<const BlockType> BlockTypes() { return kBlockTypes; }

const BlockType* FindBlockType(int id) {
  const BlockType* type = std::ranges::find(kBlockTypes, id, &BlockType::id);
  return type == std::end(kBlockTypes) ? nullptr : type;
}

}  // namespace moiety
