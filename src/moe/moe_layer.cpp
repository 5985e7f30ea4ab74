#include "moe/moe_layer.h"

#include <algorithm>
#include <cmath>

#include "moe/ffn_weights.h"

namespace moiety {
namespace {

Tensor Normalized(Device& device, const std::optional<NormWeights>& norm, Tensor x, Tensor room) {
  if (!norm) return x;
  device.Normalize(x, *norm, room.FirstRows(x.rows()));
  return room.FirstRows(x.rows());
}

}  // namespace

// The layout of the router's scratch memory.
struct MoeLayer::Buffers {
  Buffers(const RouterConfig& router, int tokens, Arena& arena)
      : logits(arena.TakeTensor(DType::kF32, tokens, router.experts)),
        routing{arena.Take<std::int32_t>(tokens * router.top_k),
                arena.TakeTensor(DType::kF32, tokens, router.top_k)} {}

  Tensor logits;
  Routing routing;
};

MoeLayer::MoeLayer(const MoeConfig& config, int layer, Split split, WeightLoader& loader)
    : router_(config.router), forced_(config.forced) {
  const std::string prefix = config.Prefix(layer);
  const MoeNames& names = ChooseNames(config, layer, loader);
  // The router is small, and rounding it would change which experts are chosen.
  if (!names.router.empty()) {
    const WeightSlice site = WeightSlice::All(prefix + names.router, router_.experts, config.hidden);
    const bool is_correction = site.Beside("bias") == prefix + names.correction_bias;
    router_weights_ = loader.LoadExact(is_correction ? site : WithAnyBias(site, config, loader));
  }
  if (std::ranges::count(config.hashed_layers, layer) > 0) {
    tables_.hash =
        loader.LoadIndices(prefix + names.hash_table, {config.hashed_tokens, router_.top_k}, router_.experts);
  } else if (router_.has_bias) {
    tables_.bias = loader.LoadVector(prefix + names.correction_bias, router_.experts);
  }
  if (const std::optional<float> epsilon = config.own_norms_epsilon) {
    router_norm_ = loader.LoadNorm(prefix + names.router_gain, config.hidden, *epsilon, /*offset=*/0,
                                   static_cast<float>(1 / std::sqrt(config.hidden)));
    experts_norm_ = loader.LoadNorm(prefix + names.experts_norm, config.hidden, *epsilon);
    tables_.scales = loader.LoadVector(prefix + names.expert_scales, router_.experts);
  }
  if (config.shared_width == 0) return;
  shared_ = LoadDenseFfn(loader, config, layer, names.shared, config.shared_width, split);
  if (config.gates_shared)
    shared_gate_ = loader.LoadExact(WeightSlice::All(prefix + names.shared_gate, 1, config.hidden));
}

Tensor MoeLayer::RouterInput(Device& device, Tensor x, Tensor room) const {
  return Normalized(device, router_norm_, x, room);
}

Tensor MoeLayer::ExpertInput(Device& device, Tensor x, Tensor room) const {
  return Normalized(device, experts_norm_, x, room);
}

std::int64_t MoeLayer::ScratchBytes(const RouterConfig& router, int tokens) {
  return Arena::Measure([&](Arena& arena) { return Buffers(router, tokens, arena); });
}

Routing MoeLayer::Route(Device& device, Tensor x, DeviceInts token_ids, std::uint64_t first_token,
                        Arena scratch) const {
  Buffers buffers(router_, x.rows(), scratch);
  buffers.routing.first_token = first_token;
  device.Linear(x, router_weights_, buffers.logits);
  device.Route(buffers.logits, router_, {tables_.bias, tables_.hash, token_ids, tables_.scales},
               buffers.routing);
  if (forced_ != ForcedRouting::kNone) device.ForceRouting(forced_, router_.experts, buffers.routing);
  return buffers.routing;
}

void MoeLayer::GateShared(Device& device, Tensor x, Tensor output, Arena scratch) const {
  if (shared_gate_.rows == 0) return;
  const Tensor logits = Buffers(router_, x.rows(), scratch).logits.Cols(0, 1);
  device.Linear(x, shared_gate_, logits);
  device.GateRows(logits, output);
}

}  // namespace moiety
