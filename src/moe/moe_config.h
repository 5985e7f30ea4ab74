#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config_reader.h"
#include "ops/matrix.h"
#include "ops/routing.h"

namespace moiety {

// The tensor names of an FFN. If they contain "{}" for an expert's number, each expert has its own tensors.
// Otherwise experts are stacked: [experts, rows, cols].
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
  // The names that transformers 5 uses in memory, and writes when told not to restore the original ones.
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
  std::string router_gain = "router.scale";
  std::string expert_scales = "router.per_expert_scale";
  std::string experts_norm = "pre_feedforward_layernorm_2.weight";
};

// A model's MoE blocks: their router, their shapes, and how the checkpoint names and lays out their tensors.
struct MoeConfig {
  int hidden = 0;
  RouterConfig router;
  ForcedRouting forced = ForcedRouting::kNone;
  std::vector<int> hashed_layers;  // The layers in which a token's id chooses its experts.
  int hashed_tokens = 0;           // The rows of the hash table.

  int width = 0;              // The intermediate size of one expert.
  int shared_width = 0;       // The intermediate size of all shared experts together; 0 if none.
  bool gates_shared = false;  // The shared experts' output is multiplied by a sigmoid gate.
  Activation activation;
  // If set, the block takes the residual stream as it is. The router and the experts each normalise it, with
  // this epsilon, and the router has a scale for each expert.
  std::optional<float> own_norms_epsilon;

  std::string layer_prefix = "model.layers.{}.";
  std::vector<MoeNames> namings = {{},
                                   {.experts = FfnNames::Fused("mlp.experts.")}};  // The published one first.
  bool needs_biases = false;  // The router and experts must have biases. Otherwise any found are used.
  bool interleaved = false;   // Fused gate and up rows alternate. Otherwise the gate's come first.
  bool transposed = false;    // Stacked float experts are stored as [experts, cols, rows].

  std::string Prefix(int layer) const;
  // Returns the layer whose prefix a tensor's name has, or -1.
  int LayerOf(std::string_view name) const;
};

// Puts the number in the place of "{}", if there is one.
std::string Numbered(std::string pattern, int number);

// Returns a softmax router with the config's expert count and top-k.
RouterConfig ReadRouter(const ConfigReader& config);

// Adds group-limited routing to `router`, and refuses groups that cannot work.
void ReadRouterGroups(const ConfigReader& config, RouterConfig& router);

}  // namespace moiety
