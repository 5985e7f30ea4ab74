#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/split.h"
#include "moe/placement.h"

namespace moiety {

// How many tokens each expert has got, from the ranks' reports. Both views are by layer, then by expert.
class LoadCounter {
 public:
  LoadCounter(const Placement& placement, int layers) : totals_(layers), recent_(layers) {
    for (int layer = 0; layer < layers; ++layer) totals_[layer].resize(placement.experts(layer));
  }

  // `counts` has a row for each of the layers, dense ones too.
  void Add(Range layers, std::span<const std::int32_t> counts) {
    const int experts = Count(counts) / layers.count;
    if (experts == 0) return;
    for (int layer = layers.first; layer < layers.end(); ++layer, counts = counts.subspan(experts)) {
      if (experts != Count(totals_[layer])) continue;
      recent_[layer].resize(experts);
      for (int expert = 0; expert < experts; ++expert) {
        totals_[layer][expert] += counts[expert];
        recent_[layer][expert] += counts[expert];
      }
    }
    ++reports_;
  }

  // So that the placement follows the traffic without jumping at every change of it.
  void Fade() {
    for (std::vector<double>& layer : recent_) {
      for (double& load : layer) load /= 2;
    }
  }

  const std::vector<std::vector<std::int64_t>>& totals() const { return totals_; }
  // Empty for a layer that has not been reported on.
  const std::vector<std::vector<double>>& recent() const { return recent_; }
  std::int64_t reports() const { return reports_; }

 private:
  std::vector<std::vector<std::int64_t>> totals_;
  std::vector<std::vector<double>> recent_;
  std::int64_t reports_ = 0;
};

}  // namespace moiety
