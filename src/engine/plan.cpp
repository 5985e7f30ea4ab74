// Engine::Plan: what a layout costs and survives, with no worker started.

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "engine/allotment.h"
#include "moiety/engine.h"

namespace moiety {
namespace {

// Whether serving goes on at once, with a whole replica and a copy of every unit, when each of the groups of
// ranks is lost alone.
std::vector<bool> Survivable(const Blueprint& blueprint, const Placement& placement,
                             const std::vector<int>& group_of) {
  std::vector<bool> survivable(group_of.back() + 1, true);
  for (const Unit& unit : placement.Units({0, blueprint.config.layers()})) {
    const std::vector<int>& copies = placement.Copies(unit);
    const int group = group_of[copies.front()];
    if (std::ranges::all_of(copies, [&](int rank) { return group_of[rank] == group; }))
      survivable[group] = false;
  }
  for (int group = 0; group < Count(survivable); ++group) {
    std::vector<bool> whole(blueprint.replicas, true);
    for (int rank = 0; rank < Count(group_of); ++rank) {
      if (group_of[rank] == group && blueprint.roles[rank].attends())
        whole[blueprint.roles[rank].replica] = false;
    }
    if (std::ranges::count(whole, true) == 0) survivable[group] = false;
  }
  return survivable;
}

// The expected bytes of a layer's dispatch and combine, if every expert is as likely as any other.
void AddExchange(const Blueprint& blueprint, const Placement& placement, int stage, int layer,
                 WireBytes& wire) {
  const RouterConfig& router = blueprint.config.moe.router;
  std::vector<int> experts(blueprint.roles.size());
  std::vector<int> units(blueprint.roles.size());
  std::vector<int> last_expert(blueprint.roles.size(), -1);
  for (const Unit& unit : placement.Units({layer, 1})) {
    const int rank = placement.Copies(unit).front();
    ++units[rank];
    if (std::exchange(last_expert[rank], unit.expert) != unit.expert) ++experts[rank];
  }
  const double token_row = RowBytes(blueprint.source.dispatch_type, blueprint.config.hidden);
  const double result_row = RowBytes(blueprint.source.result_type(), blueprint.config.hidden);
  const double owners = blueprint.replicas * blueprint.layout.tensor_slices;
  for (int rank = 0; rank < Count(units); ++rank) {
    const Role& role = blueprint.roles[rank];
    const double foreign = role.stage == stage && role.attends() ? 1 - 1 / owners : 1;
    double missed = 1;
    for (int slot = 0; slot < router.top_k; ++slot) {
      missed *= std::max(0.0, 1 - 1.0 * experts[rank] / (router.experts - slot));
    }
    wire.dispatch += foreign * token_row * (1 - missed);
    wire.combine += foreign * result_row * units[rank] * router.top_k / router.experts;
  }
}

WireBytes WireBytesPerToken(const Blueprint& blueprint, const Placement& placement) {
  const ModelConfig& config = blueprint.config;
  const Layout& layout = blueprint.layout;
  const double row = SizeOf(DType::kF32) * config.hidden;
  const int peers = layout.tensor_slices - 1;
  // The embedding's sum, the last row's sharing, and the logits.
  WireBytes wire{
      .all_reduce = peers * (2 * row + 1.0 * SizeOf(DType::kF32) * config.vocab_size / layout.tensor_slices),
      .pipeline = row * (Count(layout.stages) - 1)};
  for (int stage = 0; stage < Count(layout.stages); ++stage) {
    for (int layer = layout.stages[stage].first; layer < layout.stages[stage].end(); ++layer) {
      const bool routed = config.experts_per_layer[layer] > 0;
      wire.all_reduce += (routed && config.moe.shared_width == 0 ? 2 : 4) * peers * row;
      if (routed) AddExchange(blueprint, placement, stage, layer, wire);
    }
  }
  return wire;
}

bool HasWeights(const std::filesystem::path& folder) {
  std::error_code ignored;
  return std::ranges::any_of(std::filesystem::directory_iterator(folder, ignored),
                             [](const auto& entry) { return entry.path().extension() == ".safetensors"; });
}

}  // namespace

ModelPlan Engine::Plan(EngineOptions options, int hosts) {
  if (!HasWeights(options.model) && options.load_format == "auto") options.load_format = "dummy";
  const Blueprint blueprint(options, Blueprint::Inspect::kTensors);
  const int ranks = Count(blueprint.roles);
  if (hosts < 1 || hosts > ranks)
    Fail<InvalidArgumentError>("hosts is {}, but it must be from 1 to {}", hosts, ranks);
  std::vector<int> own(ranks);
  std::vector<int> host_of(ranks);
  std::vector<Resources> resources(ranks);
  std::int64_t largest_page = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    own[rank] = rank;
    resources[rank].host = host_of[rank] = rank * hosts / ranks;
    largest_page = std::max(largest_page, blueprint.BytesOf(blueprint.roles[rank]).page);
  }
  const Placement placement = PlaceFreely(blueprint, resources);
  const int length = options.max_model_len.value_or(blueprint.config.max_positions);
  const std::int64_t sequences = options.max_model_len ? options.max_num_seqs : 1;
  const std::int64_t pages = WantedPages(blueprint, largest_page, sequences * CeilDiv(length, kPageTokens));

  const std::vector<bool> by_rank = Survivable(blueprint, placement, own);
  ModelPlan plan{.parameters = blueprint.parameters,
                 .active_parameters = blueprint.active_parameters,
                 .expert_slices = blueprint.layout.expert_slices,
                 .kv_cache_tokens = pages * kPageTokens,
                 .wire_bytes_per_token = WireBytesPerToken(blueprint, placement),
                 .survives_loss_of_host = Survivable(blueprint, placement, host_of)};
  const std::vector<std::vector<Unit>> units = placement.UnitsByRank(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const Role& role = blueprint.roles[rank];
    const RoleBytes bytes = blueprint.BytesOf(role);
    const Range layers = blueprint.layout.stages[role.stage];
    plan.ranks.push_back({.rank = rank,
                          .host = host_of[rank],
                          .role = Published(role),
                          .first_layer = layers.first,
                          .last_layer = layers.end() - 1,
                          .expert_slices = Count(units[rank]),
                          .weight_bytes = bytes.weights + blueprint.BytesOf(units[rank]),
                          .kv_cache_bytes = pages * bytes.page,
                          .working_bytes = bytes.working,
                          .loss_is_survivable = by_rank[rank]});
  }
  return plan;
}

}  // namespace moiety
