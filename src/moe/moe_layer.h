#pragma once

#include <optional>
#include <string>

#include "checkpoint/weight_loader.h"
#include "ep/exchange.h"
#include "moe/moe_config.h"
#include "moe/placement.h"

namespace moiety {

// Loads PREFIX{gate,up,down}_proj.weight.
Ffn LoadDenseFfn(WeightLoader& loader, const std::string& prefix, int hidden, int width);

// Which experts of which layer a rank loads.
struct ExpertShare {
  const Placement& placement;
  int layer;
  int rank;
};

// One rank's part of an MoE block: the router, the shared experts, and its share of the routed ones.
class MoeLayer {
 public:
  MoeLayer(const MoeConfig& config, int hidden, const std::string& prefix, const ExpertShare& share,
           WeightLoader& loader);

  std::int64_t ScratchBytes(int tokens) const;

  // Every rank calls this, with its own tokens or with none. `out` must not be `x`.
  Status Forward(Device& device, Exchange& exchange, Tensor x, Arena scratch, Tensor out) const;

 private:
  struct Buffers;

  RouterConfig router_;
  Matrix router_weights_;
  Tensor router_bias_;
  std::optional<Ffn> shared_;
  DeviceSpan<Ffn> experts_;
  // This layer's part of the placement table.
  DeviceInts rank_of_expert_;
  DeviceInts local_index_;
};

}  // namespace moiety
