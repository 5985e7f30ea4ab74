#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/split.h"
#include "checkpoint/weight_loader.h"
#include "ep/exchange.h"
#include "model/cache_layout.h"
#include "model/limits.h"
#include "model/model_config.h"
#include "moiety/engine.h"

// The description of how a model is run, which the coordinator and every worker share.

namespace moiety {

struct Layout;

// The source of a model's weights, and the options with which they are loaded.
struct ModelSource {
  std::string path;    // Absolute: a folder, or a GGUF file.
  bool dummy = false;  // Generate dummy weights instead of reading the checkpoint.
  std::optional<int> layers;
  ForcedRouting routing = ForcedRouting::kNone;
  WeightOptions weights;
  DType dispatch_type = DType::kBF16;
  bool unties_head = false;   // The stored LM head is used although config.json ties it to the embedding.
  bool has_mtp_head = false;  // Whether the checkpoint's MTP head is loaded too.
  std::optional<std::int64_t>
      expert_memory;             // If set, a rank loads its experts on demand, and keeps this much.
  std::string weight_cache_dir;  // Absolute, or empty.
  std::string overrides;         // As EngineOptions::hf_overrides.

  DType cache_type() const { return weights.fp8_cache ? DType::kF8E4M3 : result_type(); }
  DType result_type() const { return StorageType(weights.precision); }
  ModelConfig ReadConfig() const;
  Checkpoint Open(const ModelConfig& config) const;
  ExchangeShape ExchangeFor(const ModelConfig& config, const Layout& layout, int owners) const;
};

// A rank's position in the parallel layout.
struct Role {
  static constexpr int kNoReplica = -1;

  int stage = 0;
  int replica = kNoReplica;  // kNoReplica for an expert-only rank.
  int slice = 0;             // The rank's index in its tensor-parallel group.

  bool attends() const { return replica != kNoReplica; }
  bool operator==(const Role&) const = default;
};

// Converts a role to the public API's type.
RankRole Published(const Role& role);

// Each rank's role, indexed by rank. Unset for a rank that takes no part.
using Roles = std::vector<std::optional<Role>>;

// Returns the ranks whose role matches, sorted by stage, replica and slice, with attention ranks first.
std::vector<int> RanksWhere(const Roles& roles, FunctionRef<bool(const Role&)> matches);

// The split of a model into pipeline stages, tensor slices and expert slices. It is fixed for an engine's
// life, whatever ranks come and go.
struct Layout {
  std::vector<Range> stages;  // Each stage's layers.
  int tensor_slices = 1;
  int expert_slices = 1;
  ModelLimits limits;
  CacheLayout cache;

  // Returns the roles of one replica's ranks, by stage and slice.
  std::vector<Role> ReplicaRoles(int replica) const;
};

}  // namespace moiety
