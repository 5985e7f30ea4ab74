#pragma once

#include <vector>

namespace moiety {

// Which ranks hold which experts: (layer, expert, slice) -> copies. Everything that needs an expert looks
// it up here; nothing derives its rank from its number.
class Placement {
 public:
  // One whole copy of each expert, in runs of near-equal length. Where the counts do not divide, the longer
  // runs move on from layer to layer, so that the ranks' totals stay within one expert of each other.
  static Placement Even(const std::vector<int>& experts_per_layer, int ranks);

  // The ranks with a copy. Rows go to the first.
  const std::vector<int>& Copies(int layer, int expert, int slice = 0) const {
    return table_[layer][expert][slice];
  }

  // In ascending order.
  std::vector<int> ExpertsOn(int rank, int layer) const;

 private:
  using Slices = std::vector<std::vector<int>>;

  std::vector<std::vector<Slices>> table_;
};

}  // namespace moiety
