#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config_reader.h"
#include "ops/routing.h"

namespace moiety {

// One way of naming an MoE block's tensors. Names are relative to the layer.
struct MoeNames {
  std::string router;
  // With `up`, each expert has three tensors and "{}" stands for its number. Without, `gate` is
  // [experts, 2 * width, hidden] with the gate rows first, and `down` is [experts, hidden, width].
  std::string gate;
  std::string up;
  std::string down;

  // What transformers 5 keeps in memory, and writes when told not to restore a model's original names.
  static MoeNames Fused() {
    return {"mlp.gate.weight", "mlp.experts.gate_up_proj", "", "mlp.experts.down_proj"};
  }
};

struct MoeConfig {
  RouterConfig router;
  ForcedRouting forced = ForcedRouting::kNone;
  int width = 0;                  // Of one expert.
  int shared_width = 0;           // Of all shared experts together; 0 if there are none.
  std::vector<MoeNames> namings;  // The checkpoint's own first.
};

// A softmax router with the config's expert count and top-k.
RouterConfig ReadRouter(const ConfigReader& config);

// Adds group-limited choice, and refuses groups that cannot work.
void ReadRouterGroups(const ConfigReader& config, RouterConfig& router);

}  // namespace moiety
