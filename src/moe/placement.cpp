#include "moe/placement.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace moiety {

Placement Placement::Even(const std::vector<int>& experts_per_layer, int ranks) {
  Placement placement;
  int first_longer = 0;
  for (const int experts : experts_per_layer) {
    std::vector<Slices>& layer = placement.table_.emplace_back();
    for (int rank = 0; rank < ranks; ++rank) {
      const bool longer = (rank - first_longer + ranks) % ranks < experts % ranks;
      layer.insert(layer.end(), experts / ranks + (longer ? 1 : 0), Slices{{rank}});
    }
    first_longer = (first_longer + experts) % ranks;
  }
  return placement;
}

std::vector<int> Placement::ExpertsOn(int rank, int layer) const {
  std::vector<int> experts;
  const auto has_rank = [&](const std::vector<int>& copies) { return std::ranges::count(copies, rank) > 0; };
  for (int expert = 0; expert < Count(table_[layer]); ++expert) {
    if (std::ranges::any_of(table_[layer][expert], has_rank)) experts.push_back(expert);
  }
  return experts;
}

}  // namespace moiety
