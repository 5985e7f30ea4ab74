#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/split.h"
#include "moe/placement.h"

namespace moiety {

// The count of tokens routed to each expert, from the ranks' reports. `totals` and `recent` are indexed by
// layer, then by expert.
class LoadCounter {
 public:
  LoadCounter(const Placement& placement, int layers) : totals_(layers), recent_(layers) {
    for (int layer = 0; layer < layers; ++layer) totals_[layer].resize(placement.experts(layer));
  }

  // Adds a rank's report. `counts` has a row for each of the layers, dense ones too.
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

  // Halves the recent counts, so that the placement follows the traffic without jumping at every change.
  void Decay() {
    for (std::vector<double>& layer : recent_) {
      for (double& load : layer) load /= 2;
    }
  }

  const std::vector<std::vector<std::int64_t>>& totals() const { return totals_; }
  // Returns the decayed counts. A layer's are empty until it has been reported on.
  const std::vector<std::vector<double>>& recent() const { return recent_; }
  std::int64_t reports() const { return reports_; }

 private:
  std::vector<std::vector<std::int64_t>> totals_;
  std::vector<std::vector<double>> recent_;
  std::int64_t reports_ = 0;
};

}  // namespace moiety
