#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config_reader.h"
#include "ops/matrix.h"
#include "ops/routing.h"

namespace moiety {

// With "{}" for its number, each expert has its own tensors. Without, they are stacked: [experts, rows,
// cols].
struct FfnNames {
  std::string gate;  // Empty for a plain FFN.
  std::string up;    // Empty if `gate` has the rows of both.
  std::string down;

  static FfnNames Projections(const std::string& prefix) {
    return {prefix + "gate_proj.weight", prefix + "up_proj.weight", prefix + "down_proj.weight"};
  }
  static FfnNames Numbered(const std::string& prefix) {
    return {prefix + "w1.weight", prefix + "w3.weight", prefix + "w2.weight"};
  }
  // What transformers 5 keeps in memory, and writes when told not to restore a model's original names.
  static FfnNames Fused(const std::string& prefix) {
    return {prefix + "gate_up_proj", "", prefix + "down_proj"};
  }
};

// One way of naming an MoE block's tensors, relative to the layer. The defaults are the usual ones.
struct MoeNames {
  std::string router = "mlp.gate.weight";
  FfnNames experts = FfnNames::Projections("mlp.experts.{}.");
  FfnNames shared = FfnNames::Projections("mlp.shared_experts.");
  std::string correction_bias = "mlp.gate.e_score_correction_bias";
  std::string hash_table = "mlp.gate.tid2eid";
  std::string shared_gate = "mlp.shared_expert_gate.weight";
};

struct MoeConfig {
  int hidden = 0;
  RouterConfig router;
  ForcedRouting forced = ForcedRouting::kNone;
  std::vector<int> hashed_layers;  // There, a token's id chooses its experts.
  int hashed_tokens = 0;

  int width = 0;              // Of one expert.
  int shared_width = 0;       // Of all shared experts together; 0 if there are none.
  bool gates_shared = false;  // Their output is multiplied by the sigmoid of a product of its own.
  Activation activation;

  std::string layer_prefix = "model.layers.{}.";
  std::vector<MoeNames> namings = {{},
                                   {.experts = FfnNames::Fused("mlp.experts.")}};  // The published one first.
  bool needs_biases = false;  // In the router and the experts. Otherwise those that are there are used.
  bool interleaved = false;   // Fused gate and up rows alternate. Otherwise the gate's come first.
  bool transposed = false;    // As in WeightSlice.

  std::string Prefix(int layer) const;
};

// Puts the number in the place of "{}", if there is one.
std::string Numbered(std::string pattern, int number);

// A softmax router with the config's expert count and top-k.
RouterConfig ReadRouter(const ConfigReader& config);

// Adds group-limited choice, and refuses groups that cannot work.
void ReadRouterGroups(const ConfigReader& config, RouterConfig& router);

}  // namespace moiety
