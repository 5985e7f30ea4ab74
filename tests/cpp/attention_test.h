#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>

#include "device_test.h"

// The sequence and the reference that the tests of attention share.

namespace moiety::test {

inline constexpr int kLength = 560;  // Three spans.
inline constexpr int kPages = kLength / kPageTokens;
inline constexpr float kScale = 0.4F;

// Returns the pages in reverse, so that a position is never its own slot.
inline std::vector<int> ReversedPages() {
  std::vector<int> pages(kPages);
  std::iota(pages.rbegin(), pages.rend(), 0);
  return pages;
}

inline std::vector<int> Slots() {
  const std::vector<int> pages = ReversedPages();
  std::vector<int> slots(kLength);
  for (int p = 0; p < kLength; ++p) slots[p] = pages[p / kPageTokens] * kPageTokens + p % kPageTokens;
  return slots;
}

using RowAt = std::function<Floats(int position)>;

inline Floats AsBF16(Floats values) {
  for (float& value : values) value = FromBF16(ToBF16(value));
  return values;
}

// Reference attention of one query over positions [first, last]. With `in_bf16`, every operand of a product
// is rounded to BF16: a softmax weight relative to the largest in its span of 256 positions.
inline Floats PlainAttention(const Floats& query, int first, int last, const RowAt& key, const RowAt& value,
                             bool in_bf16 = false, double total = 0) {
  const auto rounded = [&](const Floats& values) { return in_bf16 ? AsBF16(values) : values; };
  const Floats operand = rounded(query);
  std::vector<double> scores(last + 1);
  std::map<int, double> largest;
  for (int p = first; p <= last; ++p) {
    scores[p] = kScale * std::inner_product(operand.begin(), operand.end(), rounded(key(p)).data(), 0.0);
    largest[p / 256] = largest.contains(p / 256) ? std::max(largest[p / 256], scores[p]) : scores[p];
  }
  std::vector<double> sum(value(0).size());
  for (int p = first; p <= last; ++p) {
    const double weight =
        rounded({static_cast<float>(std::exp(scores[p] - largest[p / 256]))})[0] * std::exp(largest[p / 256]);
    const Floats row = rounded(value(p));
    for (int i = 0; i < Count(sum); ++i) sum[i] += weight * row[i];
    total += std::exp(scores[p]);
  }
  Floats out(sum.size());
  std::ranges::transform(sum, out.begin(), [&](double x) { return static_cast<float>(x / total); });
  return out;
}

inline bool AttendsInBF16(const Backend& backend) {
  return backend.isa >= cpu::Isa::kAvx512Bf16 && backend.precision == Precision::kAuto;
}

}  // namespace moiety::test
