#include "moe/moe_layer.h"

#include <algorithm>
#include <array>

namespace moiety {
namespace {

std::string Numbered(std::string pattern, int expert) {
  const std::size_t mark = pattern.find("{}");
  return mark == std::string::npos ? pattern : pattern.replace(mark, 2, std::to_string(expert));
}

// The naming with the most tensors present. If one is missing, the error then names the right one.
const MoeNames& ChooseNames(const MoeConfig& config, const std::string& prefix, const WeightLoader& loader) {
  const auto present = [&](const MoeNames& names) {
    return std::ranges::count_if(
        std::array{&names.router, &names.gate, &names.down},
        [&](const std::string* name) { return loader.Has(prefix + Numbered(*name, 0)); });
  };
  return *std::ranges::max_element(config.namings, {}, present);
}

Ffn LoadExpert(const MoeConfig& config, int hidden, const std::string& prefix, const MoeNames& names,
               int expert, WeightLoader& loader) {
  const int width = config.width;
  if (!names.up.empty()) {
    return {loader.Load(prefix + Numbered(names.gate, expert), width, hidden),
            loader.Load(prefix + Numbered(names.up, expert), width, hidden),
            loader.Load(prefix + Numbered(names.down, expert), hidden, width)};
  }
  const Shape gate_up = {config.router.experts, 2 * width, hidden};
  const Shape down = {config.router.experts, hidden, width};
  return {loader.Load({{prefix + names.gate, gate_up, expert, 0, width}}),
          loader.Load({{prefix + names.gate, gate_up, expert, width, width}}),
          loader.Load({{prefix + names.down, down, expert, 0, hidden}})};
}

}  // namespace

Ffn LoadDenseFfn(WeightLoader& loader, const std::string& prefix, int hidden, int width) {
  return {loader.Load(prefix + "gate_proj.weight", width, hidden),
          loader.Load(prefix + "up_proj.weight", width, hidden),
          loader.Load(prefix + "down_proj.weight", hidden, width)};
}

struct MoeLayer::Buffers {
  Buffers(const RouterConfig& router, int tokens, Arena& arena)
      : logits(arena.TakeTensor(DType::kF32, tokens, router.experts)),
        routing{arena.Take<std::int32_t>(tokens * router.top_k),
                arena.TakeTensor(DType::kF32, tokens, router.top_k)} {}

  Tensor logits;
  Routing routing;
};

MoeLayer::MoeLayer(const MoeConfig& config, int hidden, const std::string& prefix, const ExpertShare& share,
                   WeightLoader& loader)
    : router_(config.router) {
  const MoeNames& names = ChooseNames(config, prefix, loader);
  // The router is small, and rounding it would change which experts are chosen.
  router_weights_ = loader.LoadUnquantized(prefix + names.router, router_.experts, hidden);
  if (router_.has_bias)
    router_bias_ = loader.LoadVectors({{prefix + "mlp.gate.e_score_correction_bias", router_.experts}});
  if (config.shared_width > 0)
    shared_ = LoadDenseFfn(loader, prefix + "mlp.shared_experts.", hidden, config.shared_width);

  std::vector<Ffn> experts;
  std::vector<std::int32_t> local_index(router_.experts, -1);
  for (const int expert : share.placement.ExpertsOn(share.rank, share.layer)) {
    local_index[expert] = Count(experts);
    experts.push_back(LoadExpert(config, hidden, prefix, names, expert, loader));
  }
  std::vector<std::int32_t> rank_of_expert(router_.experts);
  for (int expert = 0; expert < router_.experts; ++expert) {
    rank_of_expert[expert] = share.placement.Copies(share.layer, expert).front();
  }
  experts_ = loader.Store(experts);
  local_index_ = loader.Store(local_index);
  rank_of_expert_ = loader.Store(rank_of_expert);
}

std::int64_t MoeLayer::ScratchBytes(int tokens) const {
  Arena counter;
  Buffers(router_, tokens, counter);
  return counter.used();
}

Status MoeLayer::Forward(Device& device, Exchange& exchange, Tensor x, Arena scratch, Tensor out) const {
  const Buffers buffers(router_, x.rows(), scratch);
  device.Linear(x, router_weights_, buffers.logits);
  device.Route(buffers.logits, router_, router_bias_, buffers.routing);
  if (const Status status = exchange.SendTokens(x, buffers.routing, rank_of_expert_); !status.ok())
    return status;

  // While the other ranks catch up.
  if (shared_) device.DenseFfn(x, *shared_, out);

  ExpertWork work;
  if (const Status status = exchange.ReceiveTokens(local_index_, work); !status.ok()) return status;
  device.GroupedFfn(work.inputs, work.groups, experts_, work.results);
  if (const Status status = exchange.SendResults(); !status.ok()) return status;

  return exchange.ReceiveResults(buffers.routing.weights, shared_ ? out : Tensor(), out);
}

}  // namespace moiety
