#pragma once

#include <optional>

#include "checkpoint/weight_loader.h"
#include "moe/moe_config.h"

namespace moiety {

// The part of an MoE block that stays with a token's owner: the router, and a slice of the shared experts.
// `Experts` has the routed ones.
class MoeLayer {
 public:
  MoeLayer(const MoeConfig& config, int layer, Split split, WeightLoader& loader);

  const std::optional<Ffn>& shared() const { return shared_; }
  bool has_router() const { return router_weights_.rows > 0; }
  bool needs_token_ids() const { return !tables_.hash.empty(); }

  // Return what the router and the routed experts take of the block's input: `x`, or its norm in `room`.
  Tensor RouterInput(Device& device, Tensor x, Tensor room) const;
  Tensor ExpertInput(Device& device, Tensor x, Tensor room) const;

  static std::int64_t ScratchBytes(const RouterConfig& router, int tokens);
  // Chooses each row's experts and their weights. The result lies in `scratch`.
  Routing Route(Device& device, Tensor x, DeviceInts token_ids, std::uint64_t first_token,
                Arena scratch) const;
  // Applies the shared experts' gate, if they have one, to their `output` for `x`. A Routing that Route has
  // put in the same scratch stays valid.
  void GateShared(Device& device, Tensor x, Tensor output, Arena scratch) const;

 private:
  struct Buffers;

  RouterConfig router_;
  ForcedRouting forced_;
  std::optional<NormWeights> router_norm_;
  std::optional<NormWeights> experts_norm_;
  Matrix router_weights_;
  RouterTables tables_;
  std::optional<Ffn> shared_;
  Matrix shared_gate_;
};

}  // namespace moiety
