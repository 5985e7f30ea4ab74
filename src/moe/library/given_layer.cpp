#include "moe/library/given_layer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/require.h"
#include "moe/library/arguments.h"
#include "moe/library/given_matrices.h"

namespace moiety::moe {
namespace {

StoredTensor InMemory(const std::string& name, const Array& array) {
  if (array.data == nullptr) Fail<InvalidArgumentError>("the tensor {} has no data", name);
  return {.name = name,
          .dtype = TypeOf(array),
          .shape = array.shape,
          .memory = static_cast<const std::byte*>(array.data)};
}

MoeNames GivenNames(const GivenMatrices& matrices, bool has_shared) {
  const auto if_given = [&](const std::string& name) { return matrices.Has(name) ? name : ""; };
  return {.router = if_given("router"),
          .experts = matrices.Has("gate_up") ? FfnNames{"gate_up", "", "down"}
                                             : FfnNames{if_given("gate"), "up", "down"},
          .shared = has_shared ? FfnNames{if_given("shared_gate"), "shared_up", "shared_down"} : FfnNames{},
          .correction_bias = "bias",
          .hash_table = "hash_table",
          .shared_gate = if_given("shared_router")};
}

// Returns an FFN's width. Packed codes may be padded to whole words, so only rows can be counted in them.
int GivenWidth(const GivenMatrices& matrices, const FfnNames& names, bool stacked) {
  if (const std::optional<int> cols = matrices.Cols(names.down, stacked)) return *cols;
  return names.up.empty() ? CeilDiv(matrices.Rows(names.gate, stacked), 2) : matrices.Rows(names.up, stacked);
}

// Returns every matrix of the layer, with the shape that it must have. `up` is first, since it may have
// given the width, and is then the one to blame.
std::vector<WeightSlice> GivenSites(const MoeConfig& config) {
  const MoeNames& names = config.namings.front();
  const int experts = config.router.experts;
  const int gate_rows = names.experts.up.empty() ? 2 * config.width : config.width;
  std::vector sites = {WeightSlice::Stacked(names.experts.up, experts, 0, config.width, config.hidden),
                       WeightSlice::Stacked(names.experts.gate, experts, 0, gate_rows, config.hidden),
                       WeightSlice::Stacked(names.experts.down, experts, 0, config.hidden, config.width),
                       WeightSlice::All(names.shared.gate, config.shared_width, config.hidden),
                       WeightSlice::All(names.shared.up, config.shared_width, config.hidden),
                       WeightSlice::All(names.shared.down, config.hidden, config.shared_width),
                       WeightSlice::All(names.router, experts, config.hidden),
                       WeightSlice::All(names.shared_gate, 1, config.hidden)};
  std::erase_if(sites, [](const WeightSlice& site) { return site.name.empty(); });
  return sites;
}

// Blocks of scales may run through a fused matrix, or start anew at its second half. Throws if the scales
// would have the same shape either way.
void CheckFusedBlocks(int width, int block_rows) {
  if (block_rows >= 2 * width || width % block_rows == 0) return;
  if (2 * CeilDiv(width, block_rows) != CeilDiv(2 * width, block_rows)) return;
  Fail<InvalidArgumentError>(
      "gate_up has {} rows for the gate, which is no multiple of a block's {}, so its scales are ambiguous; "
      "pass gate and up apart",
      width, block_rows);
}

}  // namespace

GivenLayer::GivenLayer(const Tensors& tensors, const RouterOptions& router, const Activation& activation,
                       const TensorFormat& format) {
  for (const auto& [name, array] : tensors) stored.push_back(InMemory(name, array));
  GivenMatrices matrices(stored, format);
  const bool has_shared =
      std::ranges::any_of(tensors, [](const auto& entry) { return entry.first.starts_with("shared_"); });
  const MoeNames names = GivenNames(matrices, has_shared);
  config = {.hidden = matrices.Rows("down", /*stacked=*/true),
            .router = ConfigOf(router, matrices.Experts("down")),
            .width = GivenWidth(matrices, names.experts, /*stacked=*/true),
            .shared_width = has_shared ? GivenWidth(matrices, names.shared, /*stacked=*/false) : 0,
            .gates_shared = !names.shared_gate.empty(),
            .activation = ConfigOf(activation),
            .layer_prefix = "",
            .namings = {names}};

  std::set<std::string> known;
  for (const WeightSlice& site : GivenSites(config)) {
    GivenMatrices::Reading reading = matrices.Identify(site);
    if (site.name == "gate_up") CheckFusedBlocks(config.width, reading.matrix.block_rows);
    known.merge(reading.tensors);
    if (site.name != names.shared_gate) known.insert(site.Beside("bias"));
  }
  for (const auto& [name, array] : tensors) {
    if (known.contains(name)) continue;
    Fail<InvalidArgumentError>("the tensor {} has no place in this layer, which can take {}", Quoted(name),
                               fmt::join(known, ", "));
  }
  quantization = matrices.scheme();

  if (config.router.has_bias) stored.push_back(InMemory("bias", router.bias));
  if (router.hash_table.empty()) return;
  config.hashed_layers = {0};
  config.hashed_tokens = Count(router.hash_table) / router.top_k;
  stored.push_back(
      InMemory("hash_table", {router.hash_table.data(), Type::kI32, {config.hashed_tokens, router.top_k}}));
}

}  // namespace moiety::moe
