#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "checkpoint/fingerprint.h"
#include "engine/draft_method.h"
#include "engine/layout.h"
#include "moe/placement.h"
#include "moiety/engine.h"

namespace moiety {

// More bytes than any rank has.
inline constexpr std::int64_t kEndlessBytes = std::int64_t{1} << 52;

// A rank's memory in bytes, apart from its routed experts.
struct RoleBytes {
  std::int64_t weights = 0;
  std::int64_t working = 0;
  std::int64_t block = 0;      // The size of one block of the cache.
  std::int64_t looked_up = 0;  // The part of `weights` of which a token reads only a row.
};

// The parallel layout and memory needs that follow from the options and the checkpoint, before any worker is
// known. Building it reads no weights, except to compare an LM head with the embedding that it is tied to.
struct ParallelPlan {
  enum class Inspect {
    kTensors,     // Checks the name, type and shape of every tensor.
    kLowerBound,  // Needs only the settings, and takes weights of unknown type to be as small as can be.
  };

  // Throws if an option is out of range or the layout is impossible.
  ParallelPlan(const EngineOptions& chosen, Inspect inspect);

  bool UsesGpu(const Role& role) const {
    return options.device == "cuda" && (role.attends() || !options.cpu_moe);
  }
  bool HoldsExperts(const Role& role) const { return !options.cpu_moe || !role.attends(); }

  RoleBytes BytesOf(const Role& role) const;
  std::int64_t BytesOf(std::span<const ExpertShard> shards) const;
  // Returns how much of the experts that a rank owns it has in memory.
  std::int64_t ResidentBytes(std::int64_t owned) const {
    return std::min(owned, source.expert_memory.value_or(owned));
  }
  // Returns the bytes of one copy of some layers' experts.
  std::int64_t ExpertBytes(Range layers) const;
  // Returns the bytes of experts that a rank can own, if it has `memory` for them. Negative if that is too
  // little.
  std::int64_t ExpertRoom(const Role& role, std::int64_t memory) const;
  // Returns the least expert_memory_bytes that holds any one shard.
  std::int64_t LargestShardBytes() const;
  // Returns the memory into which a rank reads the experts that it loads on demand.
  std::int64_t ReadAheadBytes() const;
  // Returns the role for one more expert-only rank: in the stage that has the most experts per rank.
  Role NextExpertOnlyRole(std::span<const Role> present) const;
  // Throws if the engine cannot have `count` replicas.
  void CheckReplicas(int count) const;
  // Cuts the stages anew, so that the bytes of their weights are in proportion to `stage_memory`.
  void CutByMemory(std::span<const double> stage_memory);

  EngineOptions options;
  DraftMethod draft_method;
  ModelSource source;
  ModelConfig config;
  Fingerprint fingerprint;
  std::filesystem::path kv_cache_dir;  // Absolute, since the caller may change its directory. Or empty.

  Layout layout;  // `cache.blocks` is not set: the MemoryPlan decides it.
  int replicas = 1;
  int group_size = 1;       // The number of ranks among which an expert is sliced.
  std::vector<Role> roles;  // By rank. Adjacent ranks have the most traffic, so should share a host.
  int local_ranks = 0;      // The number of leading ranks whose workers the engine starts.
  bool listens = false;     // Whether the engine accepts remote workers.

  std::int64_t parameters = 0;
  std::int64_t active_parameters = 0;
  std::int64_t mapped_parameters = 0;
  std::vector<std::vector<std::int64_t>> shard_bytes;  // By layer, then by slice.
  std::vector<std::vector<std::int64_t>>
      stored_shard_bytes;  // Likewise, as they are read from the checkpoint.

 private:
  void ChooseGrid();
  void CutLayers(Checkpoint& checkpoint);
  // Cuts the layers where a stage can begin, so that the costs are in proportion to `shares`.
  void CutStages(std::span<const double> layer_costs, std::span<const double> shares);
  void AssignRoles();
  void Measure(Checkpoint& checkpoint);
  void MeasureRoles(Checkpoint& checkpoint);
  std::int64_t GpuExchangeBytes() const;

  std::vector<std::vector<RoleBytes>> role_bytes_;  // By stage, then by slice.
  // By layer, without routed experts. The first has the embedding too, and the last the LM head.
  std::vector<std::int64_t> dense_bytes_;
};

}  // namespace moiety
