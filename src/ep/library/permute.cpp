// Permute, Unpermute and UnpermuteAndSum: sorting rows by expert and back, for RawBuffer's callers.

#include <algorithm>
#include <numeric>

#include "ep/library/rows.h"

namespace moiety::ep {
namespace {

void RequirePositions(std::span<const std::int64_t> positions, ConstBytes rows, std::int64_t row_bytes) {
  RequireRange("the size of a row", row_bytes, 1, 1 << 30);
  for (const std::int64_t position : positions)
    RequireRange("a position", position, -1, std::ssize(rows) / row_bytes - 1);
}

}  // namespace

Permutation Permute(ConstBytes rows, std::int64_t row_bytes, std::span<const std::int64_t> expert_ids,
                    int top_k, int experts, Bytes out) {
  RequireRange("the size of a row", row_bytes, 1, 1 << 30);
  RequireRange("top_k", top_k, 1, kMaxTopK);
  RequireRange("the number of experts", experts, 1, kMaxExpertCount);
  RequireSize("rows", rows.size(), CeilDiv<std::int64_t>(std::ssize(expert_ids), top_k) * row_bytes);
  RequireExpertIds(expert_ids, top_k, experts);
  RequireRoom("out", out.size(), (std::ssize(expert_ids) - std::ranges::count(expert_ids, -1)) * row_bytes);

  Permutation permutation{std::vector<std::int64_t>(experts),
                          std::vector<std::int64_t>(expert_ids.size(), -1)};
  for (const std::int64_t expert : expert_ids) {
    if (expert >= 0) ++permutation.rows_per_expert[expert];
  }
  std::vector<std::int64_t> next(experts);
  std::exclusive_scan(permutation.rows_per_expert.begin(), permutation.rows_per_expert.end(), next.begin(),
                      std::int64_t{0});
  for (std::size_t i = 0; i < expert_ids.size(); ++i) {
    if (expert_ids[i] < 0) continue;
    const std::int64_t position = permutation.positions[i] = next[expert_ids[i]]++;
    CopyBytes(&rows[i / top_k * row_bytes], row_bytes, &out[position * row_bytes]);
  }
  return permutation;
}

void Unpermute(ConstBytes rows, std::int64_t row_bytes, std::span<const std::int64_t> positions, Bytes out) {
  RequirePositions(positions, rows, row_bytes);
  RequireSize("out", out.size(), std::ssize(positions) * row_bytes);
  for (std::size_t i = 0; i < positions.size(); ++i) {
    if (positions[i] < 0) {
      std::fill_n(&out[i * row_bytes], row_bytes, std::byte{0});
    } else {
      CopyBytes(&rows[positions[i] * row_bytes], row_bytes, &out[i * row_bytes]);
    }
  }
}

void UnpermuteAndSum(ConstBytes rows, Element element, int hidden, std::span<const std::int64_t> positions,
                     std::span<const float> weights, int top_k, Bytes out) {
  RequireSummable(element);
  RequireRange("top_k", top_k, 1, kMaxTopK);
  const std::int64_t row_bytes = SizeOf(TypeOf(element)) * hidden;
  const std::int64_t tokens = std::ssize(positions) / top_k;
  RequirePositions(positions, rows, row_bytes);
  RequireSize("weights", weights.size(), std::ssize(positions));
  RequireSize("out", out.size(), tokens * row_bytes);
  RowSum sum;
  for (std::int64_t token = 0; token < tokens; ++token) {
    for (std::int64_t i = token * top_k; i < (token + 1) * top_k; ++i) {
      if (positions[i] >= 0) sum.Add(&rows[positions[i] * row_bytes], weights[i]);
    }
    sum.Write(element, hidden, &out[token * row_bytes]);
  }
}

}  // namespace moiety::ep
