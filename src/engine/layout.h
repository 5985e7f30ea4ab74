#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/split.h"
#include "checkpoint/weight_loader.h"
#include "ep/exchange.h"
#include "model/limits.h"
#include "model/model_config.h"
#include "moiety/engine.h"

// What the coordinator and every worker know of how a model is run.

namespace moiety {

struct Layout;

// Where the weights come from, and what is made of them.
struct ModelSource {
  std::string folder;  // An absolute path.
  bool dummy = false;  // The weights are made up.
  std::optional<int> layers;
  ForcedRouting routing = ForcedRouting::kNone;
  WeightOptions weights;
  DType dispatch_type = DType::kBF16;

  DType cache_type() const { return weights.fp8_cache ? DType::kF8E4M3 : result_type(); }
  DType result_type() const { return StorageType(weights.precision); }
  ModelConfig ReadConfig() const;
  Checkpoint Open(const ModelConfig& config) const;
  ExchangeShape ExchangeFor(const ModelConfig& config, const Layout& layout, int owners) const;
};

struct Role {
  static constexpr int kNoReplica = -1;

  int stage = 0;
  int replica = kNoReplica;  // Without one, the rank holds only experts.
  int slice = 0;             // Within its tensor group.

  bool attends() const { return replica != kNoReplica; }
  bool operator==(const Role&) const = default;
};

RankRole Published(const Role& role);

// By rank. Unset for a rank that takes no part.
using Roles = std::vector<std::optional<Role>>;

// The ranks that `matches` picks: those that attend first, by stage, replica and slice.
std::vector<int> RanksWhere(const Roles& roles, FunctionRef<bool(const Role&)> matches);

// How the model is cut. It holds for an engine's life, whatever ranks come and go.
struct Layout {
  std::vector<Range> stages;  // Their layers.
  int tensor_slices = 1;
  int expert_slices = 1;
  ModelLimits limits;

  // The roles of one replica's ranks, by stage and slice.
  std::vector<Role> ReplicaRoles(int replica) const;
};

}  // namespace moiety
