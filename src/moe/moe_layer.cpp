#include "moe/moe_layer.h"

#include "moe/ffn_weights.h"

namespace moiety {

struct MoeLayer::Buffers {
  Buffers(const RouterConfig& router, int tokens, Arena& arena)
      : logits(arena.TakeTensor(DType::kF32, tokens, router.experts)),
        routing{arena.Take<std::int32_t>(tokens * router.top_k),
                arena.TakeTensor(DType::kF32, tokens, router.top_k)} {}

  Tensor logits;
  Routing routing;
};

MoeLayer::MoeLayer(const MoeConfig& config, int hidden, int layer, Split split, WeightLoader& loader)
    : router_(config.router), forced_(config.forced) {
  const std::string prefix = LayerPrefix(layer);
  // The router is small, and rounding it would change which experts are chosen.
  router_weights_ = loader.LoadUnquantized(
      RowsOf::All(prefix + ChooseNames(config, layer, loader).router, router_.experts, hidden));
  if (router_.has_bias)
    router_bias_ = loader.LoadVectors({{prefix + "mlp.gate.e_score_correction_bias", router_.experts}});
  if (config.shared_width > 0)
    shared_ = LoadDenseFfn(loader, prefix + "mlp.shared_experts.", hidden, config.shared_width, split);
}

std::int64_t MoeLayer::ScratchBytes(int tokens) const {
  Arena counter;
  Buffers(router_, tokens, counter);
  return counter.used();
}

Routing MoeLayer::Route(Device& device, Tensor x, std::uint64_t first_token, Arena scratch) const {
  Buffers buffers(router_, x.rows(), scratch);
  buffers.routing.first_token = first_token;
  device.Linear(x, router_weights_, buffers.logits);
  device.Route(buffers.logits, router_, router_bias_, buffers.routing);
  if (forced_ != ForcedRouting::kNone) device.ForceRouting(forced_, router_.experts, buffers.routing);
  return buffers.routing;
}

}  // namespace moiety
