#include "moe/ffn_weights.h"

#include <algorithm>
#include <array>

namespace moiety {
namespace {

std::string Numbered(std::string pattern, int expert) {
  const std::size_t mark = pattern.find("{}");
  return mark == std::string::npos ? pattern : pattern.replace(mark, 2, std::to_string(expert));
}

Ffn LoadSlice(WeightLoader& loader, const RowsOf& gate, const RowsOf& up, const RowsOf& down, Split split) {
  const Range width = split.Of(gate.rows.count, loader.granule());
  return {loader.Load({gate.Rows(width)}), loader.Load({up.Rows(width)}), loader.Load({down.Cols(width)})};
}

}  // namespace

std::string LayerPrefix(int layer) { return fmt::format("model.layers.{}.", layer); }

// The one with the most tensors present. If one is missing, the error then names the right one.
const MoeNames& ChooseNames(const MoeConfig& config, int layer, const WeightLoader& loader) {
  const std::string prefix = LayerPrefix(layer);
  const auto present = [&](const MoeNames& names) {
    return std::ranges::count_if(
        std::array{&names.router, &names.gate, &names.down},
        [&](const std::string* name) { return loader.Has(prefix + Numbered(*name, 0)); });
  };
  return *std::ranges::max_element(config.namings, {}, present);
}

Ffn LoadDenseFfn(WeightLoader& loader, const std::string& prefix, int hidden, int width, Split split) {
  return LoadSlice(loader, RowsOf::All(prefix + "gate_proj.weight", width, hidden),
                   RowsOf::All(prefix + "up_proj.weight", width, hidden),
                   RowsOf::All(prefix + "down_proj.weight", hidden, width), split);
}

Ffn LoadExpert(WeightLoader& loader, const MoeConfig& config, int hidden, const Unit& unit, int slices) {
  const MoeNames& names = ChooseNames(config, unit.layer, loader);
  const auto name = [&](const std::string& pattern) {
    return LayerPrefix(unit.layer) + Numbered(pattern, unit.expert);
  };
  const int width = config.width;
  const Split split{unit.slice, slices};
  if (!names.up.empty()) {
    return LoadSlice(loader, RowsOf::All(name(names.gate), width, hidden),
                     RowsOf::All(name(names.up), width, hidden), RowsOf::All(name(names.down), hidden, width),
                     split);
  }
  const int experts = config.router.experts;
  const RowsOf gate_up = RowsOf::Stacked(name(names.gate), experts, unit.expert, 2 * width, hidden);
  return LoadSlice(loader, gate_up.Rows({0, width}), gate_up.Rows({width, width}),
                   RowsOf::Stacked(name(names.down), experts, unit.expert, hidden, width), split);
}

}  // namespace moiety
