#include "ops/panel.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace moiety {
namespace {

std::uint32_t WordAt(const std::byte* bytes) {
  std::uint32_t word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  return word;
}

using FourWords = std::uint32_t __attribute__((vector_size(16)));

template <bool kNibbles>
FourWords LoadFourWords(const std::byte* codes) {
  FourWords words[kNibbles ? 2 : 1];
  std::memcpy(words, codes, sizeof(words));
  if constexpr (!kNibbles) {
    return words[0];
  } else {
    return __builtin_shufflevector(words[0], words[1], 0, 2, 4, 6) |
           __builtin_shufflevector(words[0], words[1], 1, 3, 5, 7) << 4;
  }
}

// Interleaves the rows of a 4 x 4 square of words. Two calls transpose the square.
void Shuffle(FourWords (&square)[4]) {
  const auto [a, b, c, d] = square;
  square[0] = __builtin_shufflevector(a, c, 0, 4, 1, 5);
  square[1] = __builtin_shufflevector(a, c, 2, 6, 3, 7);
  square[2] = __builtin_shufflevector(b, d, 0, 4, 1, 5);
  square[3] = __builtin_shufflevector(b, d, 2, 6, 3, 7);
}

// Transposes a panel's rows of codes into lines, four words of four rows at a time. `words` must be a
// multiple of 4.
template <bool kNibbles>
void Interleave(const std::byte* codes, std::int64_t row_bytes, int words, std::byte* lines) {
  constexpr int kStep = kNibbles ? 8 : 4;
  // Works in blocks of words, since 16 rows a power of two apart would evict each other from an 8-way cache.
  constexpr int kBlock = 16;
  for (int block = 0; block < words; block += kBlock) {
    const int end = std::min(block + kBlock, words);
    for (int row = 0; row < kPanelRows; row += 4) {
      for (int w = block; w < end; w += 4) {
        FourWords square[4];
        for (int i = 0; i < 4; ++i)
          square[i] = LoadFourWords<kNibbles>(codes + (row + i) * row_bytes + w * kStep);
        Shuffle(square);
        Shuffle(square);
        for (std::int64_t i = 0; i < 4; ++i)
          std::memcpy(lines + (w + i) * kLineBytes + 4 * row, &square[i], sizeof(FourWords));
      }
    }
  }
}

void StoreScale(float scale, DType type, std::byte* target) {
  if (type == DType::kF32) {
    std::memcpy(target, &scale, sizeof(scale));
    return;
  }
  const std::uint16_t bits = type == DType::kF16 ? ToF16(scale) : ToBF16(scale);
  std::memcpy(target, &bits, sizeof(bits));
}

}  // namespace

std::string_view Name(Encoding encoding) {
  constexpr std::array kNames = {"F32", "F16", "BF16", "FP8", "int8", "int4", "FP4"};
  return kNames[static_cast<int>(encoding)];
}

void PanelRows::Reset(const MatrixLayout& layout) {
  layout_ = layout;
  row_bytes_ = std::int64_t{layout.padded_cols()} * CeilDiv(BitsOf(layout.encoding), 8);
  codes_.assign(kPanelRows * row_bytes_, std::byte{0});
  scales_.assign(kPanelRows * layout.groups(), 0);
  zeros_.assign(kPanelRows * layout.groups(), 0);
}

void PanelRows::Pack(std::byte* panel) const {
  const int words = layout_.padded_cols() / layout_.word_cols();
  const int groups = layout_.groups();
  if (groups == 0) return Interleave<false>(codes_.data(), row_bytes_, words, panel);
  const int group_words = layout_.group_cols / layout_.word_cols();
  const auto interleave = BitsOf(layout_.encoding) == 4 ? Interleave<true> : Interleave<false>;
  for (int group = 0; group < groups; ++group) {
    for (int row = 0; row < kPanelRows; ++row) {
      StoreScale(scales_[row * groups + group], layout_.scale_type, panel + row * SizeOf(layout_.scale_type));
      if (layout_.has_zeros) panel[layout_.scale_bytes() + row] = std::byte{zeros_[row * groups + group]};
    }
    panel += layout_.header_bytes();
    const int count = std::min(group_words, words - group * group_words);
    interleave(codes_.data() + group * layout_.group_cols, row_bytes_, count, panel);
    panel += count * kLineBytes;
  }
}

void Decode(Encoding encoding, const std::byte* codes, int count, float scale, int zero, float* values) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(codes);
  switch (encoding) {
    case Encoding::kF32:
      return Widen(codes, DType::kF32, count, values);
    case Encoding::kF16:
      return Widen(codes, DType::kF16, count, values);
    case Encoding::kBF16:
      return Widen(codes, DType::kBF16, count, values);
    case Encoding::kFp8:
      Widen(codes, DType::kF8E4M3, count, values);
      break;
    case Encoding::kInt8:
    case Encoding::kInt4:
      std::transform(bytes, bytes + count, values, [=](int code) { return static_cast<float>(code - zero); });
      break;
    case Encoding::kFp4:
      std::transform(bytes, bytes + count, values, [](int code) {
        constexpr std::array kMagnitudes = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
        return code < 8 ? kMagnitudes[code] : -kMagnitudes[code - 8];
      });
      break;
  }
  for (int i = 0; i < count; ++i) values[i] *= scale;
}

void UnpackRow(const MatrixLayout& layout, const std::byte* panel, int row, float* values) {
  const bool scaled = HasScales(layout.encoding);
  const bool nibbles = BitsOf(layout.encoding) == 4;
  const int step = scaled ? layout.group_cols : kMaxGroupCols;
  for (int first = 0; first < layout.padded_cols(); first += step) {
    float scale = 1;
    int zero = 0;
    if (scaled) {
      Widen(panel + row * SizeOf(layout.scale_type), layout.scale_type, 1, &scale);
      zero = layout.has_zeros ? static_cast<int>(panel[layout.scale_bytes() + row])
                              : MiddleCode(layout.encoding);
      panel += layout.header_bytes();
    }
    const int count = std::min(step, layout.padded_cols() - first);
    std::uint32_t codes[kMaxGroupCols];
    std::uint32_t* next = codes;
    for (int col = 0; col < count; col += layout.word_cols(), panel += kLineBytes) {
      const std::uint32_t word = WordAt(panel + row * sizeof(word));
      *next++ = nibbles ? word & 0x0F0F0F0F : word;
      if (nibbles) *next++ = word >> 4 & 0x0F0F0F0F;
    }
    Decode(layout.encoding, reinterpret_cast<const std::byte*>(codes), count, scale, zero, values + first);
  }
}

}  // namespace moiety
