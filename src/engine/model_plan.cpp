// Engine::Plan: estimates a layout's memory, speed, traffic and fault tolerance without starting a worker.

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/cache_folder.h"
#include "base/error.h"
#include "base/host.h"
#include "base/require.h"
#include "engine/coordinator/cache_manager.h"
#include "engine/memory_plan.h"
#include "engine/validation.h"
#include "engine/worker/speed.h"
#include "moiety/engine.h"

namespace moiety {
namespace {

// The context at which decode is estimated, which is that of `moiety bench`.
constexpr int kShortContext = 512;

// Returns, for each group of ranks, whether serving goes on at once if only that group is lost. That takes a
// whole replica and a copy of every shard.
std::vector<bool> Survivable(const ParallelPlan& plan, const Placement& placement,
                             const std::vector<int>& group_of) {
  std::vector<bool> survivable(group_of.back() + 1, true);
  for (const ExpertShard& shard : placement.Shards({0, plan.config.layers()})) {
    const std::vector<int>& copies = placement.Copies(shard);
    const int group = group_of[copies.front()];
    if (std::ranges::all_of(copies, [&](int rank) { return group_of[rank] == group; }))
      survivable[group] = false;
  }
  for (int group = 0; group < Count(survivable); ++group) {
    std::vector<bool> whole(plan.replicas, true);
    for (int rank = 0; rank < Count(group_of); ++rank) {
      if (group_of[rank] == group && plan.roles[rank].attends()) whole[plan.roles[rank].replica] = false;
    }
    if (std::ranges::count(whole, true) == 0) survivable[group] = false;
  }
  return survivable;
}

// Adds the expected bytes per token of a layer's dispatch and combine, assuming uniform routing.
void AddExchange(const ParallelPlan& plan, const Placement& placement, int stage, int layer,
                 WireBytes& wire) {
  const RouterConfig& router = plan.config.moe.router;
  std::vector<int> experts(plan.roles.size());
  std::vector<int> shards(plan.roles.size());
  std::vector<int> last_expert(plan.roles.size(), -1);
  for (const ExpertShard& shard : placement.Shards({layer, 1})) {
    const int rank = placement.Copies(shard).front();
    ++shards[rank];
    if (std::exchange(last_expert[rank], shard.expert) != shard.expert) ++experts[rank];
  }
  const double token_row = RowBytes(plan.source.dispatch_type, plan.config.hidden);
  const double result_row = RowBytes(plan.source.result_type(), plan.config.hidden);
  const double owners = plan.replicas * plan.layout.tensor_slices;
  for (int rank = 0; rank < Count(shards); ++rank) {
    const Role& role = plan.roles[rank];
    const double foreign = role.stage == stage && role.attends() ? 1 - 1 / owners : 1;
    double missed = 1;
    for (int slot = 0; slot < router.top_k; ++slot) {
      missed *= std::max(0.0, 1 - 1.0 * experts[rank] / (router.experts - slot));
    }
    wire.dispatch += foreign * token_row * (1 - missed);
    wire.combine += foreign * result_row * shards[rank] * router.top_k / router.experts;
  }
}

WireBytes WireBytesPerToken(const ParallelPlan& plan, const Placement& placement) {
  const ModelConfig& config = plan.config;
  const Layout& layout = plan.layout;
  const double row = SizeOf(DType::kF32) * config.hidden;
  const int peers = layout.tensor_slices - 1;
  // Outside the layers, tensor groups all-reduce the embedding, share the last row, and exchange the logits.
  WireBytes wire{
      .all_reduce = peers * (2 * row + 1.0 * SizeOf(DType::kF32) * config.vocab_size / layout.tensor_slices),
      .pipeline = row * config.residual.streams * (Count(layout.stages) - 1)};
  for (int stage = 0; stage < Count(layout.stages); ++stage) {
    for (int layer = layout.stages[stage].first; layer < layout.stages[stage].end(); ++layer) {
      const LayerSpec& spec = config.specs[layer];
      const bool has_side_ffn = spec.dense_width > 0 || config.moe.shared_width > 0;
      wire.all_reduce += ((has_side_ffn ? 4 : 2) + (spec.ngrams ? 1 : 0)) * peers * row;
      if (spec.experts > 0) AddExchange(plan, placement, stage, layer, wire);
    }
  }
  return wire;
}

// Sets the expected hit rate of the experts and the reads for a token, assuming uniform routing.
void AddDiskReads(const ParallelPlan& plan, const Placement& placement,
                  const std::vector<std::vector<ExpertShard>>& shards_by_rank, ModelPlan& result) {
  const RouterConfig& router = plan.config.moe.router;
  const auto& read_bytes = plan.source.weight_cache_dir.empty() ? plan.stored_shard_bytes : plan.shard_bytes;
  double uses = 0;
  double misses = 0;
  for (const std::vector<ExpertShard>& shards : shards_by_rank) {
    const std::int64_t owned = plan.BytesOf(shards);
    for (const ExpertShard& shard : shards) {
      const double use = 1.0 * router.top_k / router.experts / Count(placement.Copies(shard));
      const double miss = use * (1 - 1.0 * plan.ResidentBytes(owned) / owned);
      uses += use;
      misses += miss;
      result.disk_bytes_per_token += miss * read_bytes[shard.layer][shard.slice];
    }
  }
  if (uses > 0) result.expert_hit_rate = 1 - misses / uses;
}

// Returns the positions of long prompts that kv_cache_dir_bytes holds.
std::int64_t TokensOnDisk(const ParallelPlan& plan) {
  const CacheLayout& cache = plan.layout.cache;
  std::int64_t block_bytes = 0;
  for (const Role& role : plan.layout.ReplicaRoles(0)) block_bytes += plan.BytesOf(role).block;
  const int interval = ResumePoints::Interval(cache);
  std::int64_t bytes = 0;
  for (const CacheGroup& group : cache.groups) {
    const int positions = group.kind == CacheKind::kFull ? interval : group.is_paged() ? group.window : 1;
    bytes += CeilDiv(positions, kPageTokens) * CacheFolder::FileBytes(group.blocks * block_bytes);
  }
  return static_cast<std::int64_t>(1.0 * plan.options.kv_cache_dir_bytes / bytes * interval);
}

// Returns ModelPlan::decode_bytes_per_token. The ranks of a host have equal shares of its bandwidth, and a
// stage takes as long as its slowest rank, first for attention and then for the experts.
double DecodeBytesPerToken(const ParallelPlan& plan, const Placement& placement,
                           const std::vector<std::vector<ExpertShard>>& shards_by_rank,
                           const std::vector<int>& host_of) {
  const RouterConfig& router = plan.config.moe.router;
  const std::int64_t blocks = SequenceBlocks(plan, std::min(kShortContext, plan.config.max_positions));
  std::vector<double> dense(plan.layout.stages.size());
  std::vector<double> routed(plan.layout.stages.size());
  for (int rank = 0; rank < Count(plan.roles); ++rank) {
    const Role& role = plan.roles[rank];
    const RoleBytes bytes = plan.BytesOf(role);
    const auto sharers = static_cast<double>(std::ranges::count(host_of, host_of[rank]));
    double experts = 0;
    for (const ExpertShard& shard : shards_by_rank[rank])
      experts += 1.0 * plan.shard_bytes[shard.layer][shard.slice] / Count(placement.Copies(shard));
    dense[role.stage] =
        std::max(dense[role.stage], sharers * (bytes.weights - bytes.looked_up + blocks * bytes.block));
    routed[role.stage] = std::max(routed[role.stage], sharers * experts * router.top_k / router.experts);
  }
  return std::reduce(dense.begin(), dense.end()) + std::reduce(routed.begin(), routed.end());
}

// Returns how the engine would use the hosts' memory. If it would refuse the model, says why in `result`.
std::optional<MemoryPlan> TryToFit(ParallelPlan& plan, std::span<const Resources> ranks, ModelPlan& result) {
  try {
    return FitToMemory(plan, ranks);
  } catch (const OutOfMemoryError& error) {
    result.shortfall = error.what();
    result.advised_expert_memory_bytes = AdvisedExpertMemory(plan, ranks);
    return std::nullopt;
  }
}

// Sets what the KV cache is planned for, within `most_blocks`. Returns its blocks.
std::int64_t PlanCache(const ParallelPlan& plan, std::int64_t most_blocks, ModelPlan& result) {
  const EngineOptions& options = plan.options;
  std::int64_t largest_block = 0;
  for (const Role& role : plan.roles) largest_block = std::max(largest_block, plan.BytesOf(role).block);
  const int length = options.max_model_len.value_or(plan.config.max_positions);
  const std::int64_t sequences = options.max_model_len && result.shortfall.empty() ? options.max_num_seqs : 1;
  const std::int64_t per_sequence = AmpleBlocks(plan, length);
  const std::int64_t blocks =
      std::min(most_blocks, WantedBlocks(plan, largest_block, sequences * per_sequence));
  // As many sequences of that length as fit, or else the longest that does.
  result.context = LongestSequence(plan, blocks);
  result.sequences = static_cast<int>(std::max<std::int64_t>(1, blocks / per_sequence));
  result.kv_cache_tokens = std::max<std::int64_t>(
      result.context, blocks < per_sequence ? 0 : blocks * RoundUp(length, kPageTokens) / per_sequence);
  return blocks;
}

// A GGUF file counts as having none, since its dummy weights have the types of the real ones.
bool HasWeights(const std::filesystem::path& folder) {
  std::error_code ignored;
  return std::ranges::any_of(std::filesystem::directory_iterator(folder, ignored),
                             [](const auto& entry) { return entry.path().extension() == ".safetensors"; });
}

}  // namespace

std::int64_t Engine::HostMemory() { return AvailableMemory(); }

double Engine::MeasureBandwidth(std::optional<int> threads) {
  ValidateOptions({.threads = threads});
  return MeasureHostBandwidth(threads);
}

ModelPlan Engine::Plan(EngineOptions options, int hosts, std::optional<std::int64_t> host_memory) {
  if (!HasWeights(options.model) && options.load_format == "auto") options.load_format = "dummy";
  ParallelPlan plan(options, ParallelPlan::Inspect::kTensors);
  const int ranks = Count(plan.roles);
  RequireRange("hosts", hosts, 1, ranks);
  RequireRange("host_memory", host_memory.value_or(1), 1, kEndlessBytes);
  if (host_memory && options.device == "cuda")
    Fail<InvalidArgumentError>("host_memory is for ranks on CPUs, but device is 'cuda'");
  std::vector<int> own(ranks);
  std::vector<int> host_of(ranks);
  std::vector<Resources> resources(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    own[rank] = rank;
    host_of[rank] = rank * hosts / ranks;
    resources[rank] = {host_of[rank], host_of[rank], host_memory.value_or(0)};
  }

  ModelPlan result{.parameters = plan.parameters,
                   .active_parameters = plan.active_parameters,
                   .expert_slices = plan.layout.expert_slices,
                   .mapped_parameters = plan.mapped_parameters,
                   .expert_bytes = plan.ExpertBytes({0, plan.config.layers()})};
  std::optional<MemoryPlan> fitted = host_memory ? TryToFit(plan, resources, result) : std::nullopt;
  const std::int64_t blocks = PlanCache(plan, fitted ? fitted->blocks : kEndlessBytes, result);
  const Placement placement = fitted ? std::move(fitted->placement) : PlaceFreely(plan, resources);
  result.wire_bytes_per_token = WireBytesPerToken(plan, placement);
  result.survives_loss_of_host = Survivable(plan, placement, host_of);
  const std::vector<bool> by_rank = Survivable(plan, placement, own);
  const std::vector<std::vector<ExpertShard>> shards = placement.ShardsByRank(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const Role& role = plan.roles[rank];
    const RoleBytes bytes = plan.BytesOf(role);
    const Range layers = plan.layout.stages[role.stage];
    result.ranks.push_back({.rank = rank,
                            .host = host_of[rank],
                            .role = Published(role),
                            .first_layer = layers.first,
                            .last_layer = layers.end() - 1,
                            .expert_slices = Count(shards[rank]),
                            .weight_bytes = bytes.weights + plan.ResidentBytes(plan.BytesOf(shards[rank])),
                            .kv_cache_bytes = blocks * bytes.block,
                            .working_bytes = bytes.working,
                            .loss_is_survivable = by_rank[rank]});
  }
  result.decode_bytes_per_token = DecodeBytesPerToken(plan, placement, shards, host_of);
  AddDiskReads(plan, placement, shards, result);
  if (options.kv_cache_dir) result.kv_cache_dir_tokens = TokensOnDisk(plan);
  return result;
}

}  // namespace moiety
