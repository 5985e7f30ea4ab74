#include "checkpoint/dummy_blocks.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

namespace moiety {

// Any bytes are a block. So each is the best of some random ones, which takes no knowledge of where a type
// keeps its scales.
std::vector<std::uint8_t> MakeDummyBlocks(const BlockType& type, std::int64_t cols) {
  constexpr int kBlocks = 251;
  constexpr int kTries = 64;
  std::minstd_rand random(type.id);
  std::vector<std::uint8_t> blocks(kBlocks * type.bytes);
  std::vector<std::uint8_t> block(type.bytes);
  std::vector<float> values(type.cols);
  for (auto kept = blocks.begin(); kept != blocks.end(); kept += type.bytes) {
    double least_miss = std::numeric_limits<double>::infinity();
    for (int i = 0; i < kTries; ++i) {
      std::ranges::generate(block, [&] { return static_cast<std::uint8_t>(random() >> 8); });
      type.Dequantize(block.data(), 1, values.data());
      const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
      const double miss = std::abs(std::log(squares / type.cols * static_cast<double>(cols)));
      if (!(miss < least_miss)) continue;  // Also passes over a block that is not finite.
      least_miss = miss;
      std::ranges::copy(block, kept);
    }
  }
  return blocks;
}

}  // namespace moiety
