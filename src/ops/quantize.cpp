// Rounding weights while they load. The loops have fixed lengths and no branches, so that compilers vectorise
// them: they run once for every weight of a model.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>

#include "ops/panel.h"

namespace moiety {
namespace {

constexpr int kInt4Cols = 32;
constexpr int kFp8Cols = 128;

// Adding it rounds to an integer, and leaves that in the low bits.
constexpr float kRounder = 0x1.8p23F;
constexpr float kLeastScale = 0x1p-120F;

template <int kCols>
using Values = std::span<const float, kCols>;

// The compiler may not reorder a sum of floats, so this spells out its lanes.
using Four = float __attribute__((vector_size(16)));

Four FourAt(std::span<const float> values, int i) {
  Four four;
  std::memcpy(&four, &values[i], sizeof(four));
  return four;
}

float SumOf(Four four) { return four[0] + four[1] + (four[2] + four[3]); }

// Over the bits, which unlike a maximum of floats lets a NaN through.
template <int kCols>
float LargestMagnitude(Values<kCols> values) {
  std::int32_t largest = 0;
  for (const float value : values)
    largest = std::max(largest, std::bit_cast<std::int32_t>(value) & 0x7FFFFFFF);
  return std::bit_cast<float>(largest);
}

// Rounded up to a BF16, so that no value exceeds `limit` times the scale as it is stored.
template <int kCols>
float CoveringScale(Values<kCols> values, float limit) {
  const float scale = std::max(LargestMagnitude<kCols>(values) / limit, kLeastScale);
  return std::isnan(scale) ? scale
                           : std::bit_cast<float>((std::bit_cast<std::uint32_t>(scale) + 0xFFFF) & ~0xFFFFU);
}

// Neighbouring scales round quite differently, so the best of a few leaves a tenth less squared error.
template <int kCols>
float ToInt8(Values<kCols> values, std::uint8_t* codes) {
  const float least = CoveringScale<kCols>(values, 127);
  float scale = least;
  float least_error = std::numeric_limits<float>::infinity();
  for (std::uint32_t step = 0; step < 4; ++step) {
    const auto candidate = std::bit_cast<float>(std::bit_cast<std::uint32_t>(least) + (step << 16));
    const float gain = 1 / candidate;
    Four squares{};
    for (int i = 0; i < kCols; i += 4) {
      const Four scaled = FourAt(values, i) * gain;
      const Four miss = scaled + kRounder - kRounder - scaled;
      squares += miss * miss;
    }
    const float error = std::sqrt(SumOf(squares)) * candidate;
    scale = error < least_error ? candidate : scale;
    least_error = std::min(least_error, error);
  }
  const float inverse = 1 / scale;
  for (int i = 0; i < kCols; ++i) {
    codes[i] = static_cast<std::uint8_t>(std::bit_cast<std::int32_t>(values[i] * inverse + kRounder) + 128);
  }
  return scale;
}

float ToFp8(Values<kFp8Cols> values, std::uint8_t* codes) {
  const float scale = CoveringScale<kFp8Cols>(values, 448);
  const float inverse = 1 / scale;
  // A NaN stays in the scale.
  for (int i = 0; i < kFp8Cols; ++i) codes[i] = ToF8E4M3(std::isfinite(scale) ? values[i] * inverse : 0);
  return scale;
}

Four Int4Steps(Four scaled) {
  scaled = scaled > -8.0F ? scaled : -8.0F;
  scaled = scaled < 7.0F ? scaled : 7.0F;
  return scaled + kRounder - kRounder;
}

// The extreme value goes to the long end of -8..7, whatever its sign. Of a few places for it, the one wins
// that leaves the least squared error once the scale has been fitted to its steps.
float ToInt4(Values<kInt4Cols> values, std::uint8_t* codes) {
  const float largest = LargestMagnitude<kInt4Cols>(values);
  std::fill_n(codes, kInt4Cols, 8);
  if (!std::isfinite(largest) || largest < kLeastScale) return largest * 0;
  int positive = 0;
  for (const float value : values) positive |= static_cast<int>(value == largest);
  const float extreme = positive != 0 ? largest : -largest;

  float best_fit = 0;
  float scale = 0;
  for (const float place : {-7.2F, -7.9F, -8.6F}) {
    Four products{};
    Four squares{};
    const float gain = place / extreme;
    for (int i = 0; i < kInt4Cols; i += 4) {
      const Four steps = Int4Steps(FourAt(values, i) * gain);
      products += steps * FourAt(values, i);
      squares += steps * steps;
    }
    const float product = SumOf(products);
    const float fitted = product / SumOf(squares);
    if (const float fit = fitted / extreme * (product / extreme); fit > best_fit) {
      best_fit = fit;
      scale = fitted;
    }
  }
  scale = FromBF16(ToBF16(scale));
  std::array<float, kInt4Cols> steps;
  for (int i = 0; i < kInt4Cols; i += 4) {
    const Four four = Int4Steps(FourAt(values, i) * (1 / scale));
    std::memcpy(&steps[i], &four, sizeof(four));
  }
  for (int i = 0; i < kInt4Cols; ++i) codes[i] = static_cast<std::uint8_t>(static_cast<int>(steps[i]) + 8);
  return scale;
}

template <int kCols, float (*kRound)(Values<kCols>, std::uint8_t*)>
void QuantizeGroups(const float* source, const MatrixLayout& layout, std::byte* codes, float* scales) {
  for (int first = 0; first < layout.cols; first += kMaxGroupCols) {
    const int count = std::min(kMaxGroupCols, layout.cols - first);
    const int padded = std::min(kMaxGroupCols, layout.padded_cols() - first);
    float values[kMaxGroupCols];
    std::uint8_t rounded[kMaxGroupCols];
    std::fill(std::copy_n(source + first, count, values), std::end(values), 0.0F);
    if (layout.rotated) Rotate(values, padded);
    for (int i = 0; i < padded; i += kCols) *scales++ = kRound(Values<kCols>(values + i, kCols), rounded + i);
    std::memcpy(codes + first, rounded, padded);
  }
}

}  // namespace

void Rotate(float* values, int count) {
  constexpr int kFours = kRotatedCols / 4;
  for (float* group = values; group < values + count; group += kRotatedCols) {
    Four fours[kFours];
    std::memcpy(fours, group, sizeof(fours));
    for (Four& four : fours) {
      four = __builtin_shufflevector(four, four, 1, 0, 3, 2) + four * Four{1, -1, 1, -1};
      four = __builtin_shufflevector(four, four, 2, 3, 0, 1) + four * Four{1, 1, -1, -1};
    }
#pragma GCC unroll 4
    for (int distance = 1; distance < kFours; distance *= 2) {
#pragma GCC unroll 16
      for (int i = 0; i < kFours; ++i) {
        if ((i & distance) != 0) continue;
        const Four difference = fours[i] - fours[i + distance];
        fours[i] += fours[i + distance];
        fours[i + distance] = difference;
      }
    }
    for (Four& four : fours) four *= 0.125F;
    std::memcpy(group, fours, sizeof(fours));
  }
}

MatrixLayout QuantizedLayout(Encoding encoding, InputRounding rounding) {
  const int int8_cols = rounding == InputRounding::kFast ? kRotatedCols : kMinGroupCols;
  return {.encoding = encoding,
          .group_cols = encoding == Encoding::kInt8   ? int8_cols
                        : encoding == Encoding::kInt4 ? kInt4Cols
                                                      : kFp8Cols,
          .scale_type = DType::kBF16,
          .rotated = encoding == Encoding::kInt8};
}

void PanelRows::Quantize(int row, const float* values) {
  const auto quantize = layout_.encoding == Encoding::kFp8    ? QuantizeGroups<kFp8Cols, ToFp8>
                        : layout_.encoding == Encoding::kInt4 ? QuantizeGroups<kInt4Cols, ToInt4>
                        : layout_.group_cols == kRotatedCols
                            ? QuantizeGroups<kRotatedCols, ToInt8<kRotatedCols>>
                            : QuantizeGroups<kMinGroupCols, ToInt8<kMinGroupCols>>;
  quantize(values, layout_, codes(row), scales(row));
}

}  // namespace moiety
