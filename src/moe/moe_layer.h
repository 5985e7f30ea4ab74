#pragma once

#include <optional>

#include "checkpoint/weight_loader.h"
#include "moe/moe_config.h"

namespace moiety {

// The part of an MoE block that stays with a token's owner: the router, and a slice of the shared experts.
// `Experts` has the routed ones.
class MoeLayer {
 public:
  MoeLayer(const MoeConfig& config, int hidden, int layer, Split split, WeightLoader& loader);

  const std::optional<Ffn>& shared() const { return shared_; }

  std::int64_t ScratchBytes(int tokens) const;
  // The result lies in `scratch`.
  Routing Route(Device& device, Tensor x, std::uint64_t first_token, Arena scratch) const;

 private:
  struct Buffers;

  RouterConfig router_;
  ForcedRouting forced_;
  Matrix router_weights_;
  Tensor router_bias_;
  std::optional<Ffn> shared_;
};

}  // namespace moiety
