#include "moe/ffn_weights.h"

#include <algorithm>
#include <array>

namespace moiety {
namespace {

// Loads a slice of an FFN. site(name, rows, cols) returns the WeightSlice of one of its matrices.
template <class Site>
Ffn LoadSlice(WeightLoader& loader, const MoeConfig& config, const FfnNames& names, int width, Split split,
              WeightRole role, const Site& site) {
  const auto find = [&](const std::string& name, int rows, int cols) {
    return WithAnyBias(site(name, rows, cols), config, loader);
  };
  std::optional<WeightSlice> gate;
  WeightSlice up;
  if (names.up.empty()) {
    const WeightSlice both = find(names.gate, 2 * width, config.hidden);
    const int step = config.interleaved ? 2 : 1;
    gate = both.Rows({0, width}, step);
    up = both.Rows({config.interleaved ? 1 : width, width}, step);
  } else {
    if (!names.gate.empty()) gate = find(names.gate, width, config.hidden);
    up = find(names.up, width, config.hidden);
  }
  Ffn ffn = loader.LoadFfn(gate, up, find(names.down, config.hidden, width), split, role);
  ffn.activation = config.activation;
  return ffn;
}

}  // namespace

// Picks the naming with the most tensors present, so that the error for a missing tensor has the right name.
const MoeNames& ChooseNames(const MoeConfig& config, int layer, const WeightLoader& loader) {
  const std::string prefix = config.Prefix(layer);
  const auto present = [&](const MoeNames& names) {
    return std::ranges::count_if(
        std::array{&names.router, &names.experts.gate, &names.experts.down},
        [&](const std::string* name) { return loader.HasMatrix(prefix + Numbered(*name, 0)); });
  };
  return *std::ranges::max_element(config.namings, {}, present);
}

WeightSlice WithAnyBias(const WeightSlice& site, const MoeConfig& config, const WeightLoader& loader) {
  return site.WithBias(config.needs_biases || loader.Has(site.Beside("bias")));
}

Ffn LoadDenseFfn(WeightLoader& loader, const MoeConfig& config, int layer, const FfnNames& names, int width,
                 Split split) {
  return LoadSlice(loader, config, names, width, split, WeightRole::kDense,
                   [&](const std::string& name, int rows, int cols) {
                     return WeightSlice::All(config.Prefix(layer) + name, rows, cols);
                   });
}

Ffn LoadExpert(WeightLoader& loader, const MoeConfig& config, const ExpertShard& shard, int slices) {
  const auto site = [&](const std::string& pattern, int rows, int cols) {
    const std::string name = config.Prefix(shard.layer) + Numbered(pattern, shard.expert);
    if (pattern.find("{}") != std::string::npos) return WeightSlice::All(name, rows, cols);
    WeightSlice stacked = WeightSlice::Stacked(name, config.router.experts, shard.expert, rows, cols);
    stacked.transposed = config.transposed;
    return stacked;
  };
  return LoadSlice(loader, config, ChooseNames(config, shard.layer, loader).experts, config.width,
                   {shard.slice, slices}, WeightRole::kRoutedExpert, site);
}

}  // namespace moiety
