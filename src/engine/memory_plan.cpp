#include "engine/memory_plan.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/error.h"
#include "engine/coordinator/cache_manager.h"
#include "moe/balance.h"

namespace moiety {
namespace {

// Keeps a cache's slot numbers within an int, and its tables small.
constexpr std::int64_t kMaxBlocks = 1 << 22;
// The limit on a sequence's length, which keeps an indexer's scores within the devices' scratch memory.
constexpr int kMaxLength = ((1 << 17) - 1) * kPageTokens;

// Returns the further states and inputs, in blocks, that drafts take. A sequence runs without them too.
std::int64_t DraftBlocks(const ParallelPlan& plan) {
  const CacheLayout& cache = plan.layout.cache;
  const int draft = plan.layout.limits.max_draft;
  if (!cache.has_state() || draft == 0) return 0;
  return (plan.config.has_mtp_head ? 2 : 1) * cache.groups.back().blocks + 2 * draft * cache.draft_blocks;
}

// Returns the fewest blocks that will do: enough for max_model_len if that is set, else for one page.
std::int64_t LeastBlocks(const ParallelPlan& plan) {
  const int length = plan.options.max_model_len.value_or(1);
  if (length > plan.config.max_positions) {
    Fail<InvalidArgumentError>(
        "max_model_len is {}, but the model's max_position_embeddings, with any rope_scaling, is {}", length,
        plan.config.max_positions);
  }
  if (length > kMaxLength)
    Fail<InvalidArgumentError>("max_model_len is {}, but the limit is {}", length, kMaxLength);
  return SequenceBlocks(plan, length);
}

std::vector<ExpertGroup> GroupsOf(const ParallelPlan& plan, int stage,
                                  std::span<const RankCapacity> capacities) {
  const Range layers = plan.layout.stages[stage];
  std::int64_t expert_bytes = 1;
  for (const auto& slices : std::span(plan.shard_bytes).subspan(layers.first, layers.count)) {
    expert_bytes = std::max(expert_bytes, std::reduce(slices.begin(), slices.end()));
  }
  std::vector<ExpertGroup> groups;
  for (int rank = 0, attending = 0; rank < Count(capacities); ++rank) {
    if (!capacities[rank].eligible) continue;
    if (!plan.roles[rank].attends() || attending++ % plan.group_size == 0) groups.emplace_back();
    groups.back().ranks.push_back(rank);
  }
  // A group's speed is limited by its slowest rank, and its capacity by the rank with the least room.
  for (ExpertGroup& group : groups) {
    const auto least = [&](auto field) {
      return capacities[std::ranges::min(group.ranks, {},
                                         [&](int rank) { return capacities[rank].*field; })].*
             field;
    };
    group.speed = Count(group.ranks) * least(&RankCapacity::speed);
    group.capacity =
        Count(group.ranks) * least(&RankCapacity::room) / plan.options.expert_copies / expert_bytes;
  }
  return groups;
}

// Places the experts within each rank's `room`. Returns nothing if they do not fit.
std::optional<Placement> Place(const ParallelPlan& plan, std::span<const Resources> ranks,
                               const std::vector<std::int64_t>& room) {
  const int copies = plan.options.expert_copies;
  Placement placement(plan.config.experts_per_layer(), plan.layout.expert_slices);
  for (int stage = 0; stage < Count(plan.layout.stages); ++stage) {
    const Range layers = plan.layout.stages[stage];
    std::vector<RankCapacity> capacities;
    capacities.reserve(ranks.size());
    for (int rank = 0; rank < Count(ranks); ++rank) {
      const Role& role = plan.roles[rank];
      capacities.push_back(
          {role.stage == stage && plan.HoldsExperts(role), ranks[rank].host, ranks[rank].speed, room[rank]});
    }
    if (const auto count = std::ranges::count_if(capacities, &RankCapacity::eligible); count < copies) {
      Fail<InvalidArgumentError>(
          "expert_copies is {}, but copies need different ranks, and a stage has only {}", copies, count);
    }
    if (!placement.Deal(layers, GroupsOf(plan, stage, capacities))) return std::nullopt;
    for (const ExpertShard& shard : placement.Shards(layers)) {
      capacities[placement.Copies(shard).front()].room -= plan.shard_bytes[shard.layer][shard.slice];
    }
    for (int layer = layers.first; layer < layers.end() && copies > 1; ++layer) {
      LayerBalancer balancer(placement, layer, capacities, plan.shard_bytes[layer]);
      for (const ExpertShard& shard : placement.Shards({layer, 1})) {
        if (!balancer.Replicate(shard, copies)) return std::nullopt;
      }
    }
    const int redundant = plan.options.num_redundant_experts;
    for (int layer = layers.first; layer < layers.end() && redundant > 0; ++layer) {
      LayerBalancer(placement, layer, capacities, plan.shard_bytes[layer]).AddCopies(copies, redundant);
    }
    if (std::ranges::min(capacities, {}, &RankCapacity::room).room < 0) return std::nullopt;
  }
  return placement;
}

// Returns the memory that each rank's experts take when every rank has enough.
std::vector<std::int64_t> ExpertBytes(const ParallelPlan& plan, std::span<const Resources> ranks) {
  std::vector<std::int64_t> bytes;
  for (const std::vector<ExpertShard>& shards : PlaceFreely(plan, ranks).ShardsByRank(Count(plan.roles))) {
    const Role& role = plan.roles[bytes.size()];
    const bool may_own_all = plan.source.expert_memory && plan.HoldsExperts(role);
    bytes.push_back(may_own_all ? plan.ResidentBytes(plan.ExpertBytes(plan.layout.stages[role.stage]))
                                : plan.BytesOf(shards));
  }
  return bytes;
}

// Returns the bytes that each rank has for experts and the KV cache. A memory pool is divided by need.
std::vector<std::int64_t> Budgets(const ParallelPlan& plan, std::span<const Resources> ranks,
                                  const std::vector<std::int64_t>& expert_bytes) {
  std::map<int, std::pair<std::int64_t, int>> need_and_ranks;
  for (int rank = 0; rank < Count(ranks); ++rank) {
    const RoleBytes bytes = plan.BytesOf(plan.roles[rank]);
    auto& [need, count] = need_and_ranks[ranks[rank].memory_pool];
    need += bytes.weights + bytes.working + expert_bytes[rank];
    ++count;
  }
  std::vector<std::int64_t> budgets;
  for (int rank = 0; rank < Count(ranks); ++rank) {
    const auto [need, count] = need_and_ranks[ranks[rank].memory_pool];
    budgets.push_back(expert_bytes[rank] + (ranks[rank].memory - need) / count);
  }
  return budgets;
}

// Names the rank that lacks the most for its share and `blocks` of cache. Ranks of one pool are short
// together, and then it names none.
std::string ShortestRank(const ParallelPlan& plan, std::span<const Resources> ranks,
                         const std::vector<std::int64_t>& expert_bytes, std::int64_t blocks) {
  if (std::ranges::count(ranks, ranks.front().memory_pool, &Resources::memory_pool) == std::ssize(ranks))
    return "";
  std::vector<std::int64_t> spare = Budgets(plan, ranks, expert_bytes);
  for (int rank = 0; rank < Count(ranks); ++rank)
    spare[rank] -= expert_bytes[rank] + blocks * plan.BytesOf(plan.roles[rank]).block;
  const auto rank = std::ranges::min_element(spare) - spare.begin();
  if (spare[rank] >= 0) return "";
  const Range layers = plan.layout.stages[plan.roles[rank].stage];
  return fmt::format("; rank {} is {} short for its share of layers {} to {}", rank,
                     FormatBytes(-spare[rank]), layers.first, layers.end() - 1);
}

[[noreturn]] void RefuseWeights(const ParallelPlan& plan, std::span<const Resources> ranks,
                                const std::vector<std::int64_t>& expert_bytes) {
  RoleBytes total{std::reduce(expert_bytes.begin(), expert_bytes.end())};
  std::map<int, std::int64_t> pools;
  std::string cramped = ShortestRank(plan, ranks, expert_bytes, 0);
  for (int rank = 0; rank < Count(ranks); ++rank) {
    const RoleBytes bytes = plan.BytesOf(plan.roles[rank]);
    total.weights += bytes.weights;
    total.working += bytes.working;
    pools[ranks[rank].memory_pool] = ranks[rank].memory;
    if (ranks[rank].memory < bytes.weights + bytes.working && ranks.size() > 1) {
      cramped = fmt::format("; rank {} has {}, and needs {} before any expert", rank,
                            FormatBytes(ranks[rank].memory), FormatBytes(bytes.weights + bytes.working));
    }
  }
  std::int64_t available = 0;
  for (const auto& pool : pools) available += pool.second;
  // An expert has at least two matrices.
  const bool can_shrink = plan.LargestShardBytes() * plan.layout.expert_slices >=
                          2 * SizeOf(DType::kBF16) * plan.config.hidden * plan.config.moe.width;
  const std::optional<std::int64_t> advised = AdvisedExpertMemory(plan, ranks);
  Fail<OutOfMemoryError>(
      "{} does not fit in memory: on {} rank{} it needs at least {} for weights and {} to work in, and {} is "
      "available{}{}{}",
      plan.source.path, ranks.size(), ranks.size() == 1 ? "" : "s", FormatBytes(total.weights),
      FormatBytes(total.working), FormatBytes(available), cramped,
      can_shrink ? "; int8 quantization would halve 16-bit weights" : "",
      advised
          ? fmt::format("; with expert_memory_bytes={0} (--expert-memory-bytes {0}) it runs, and reads the "
                        "other experts from disk",
                        *advised)
          : "");
}

}  // namespace

std::int64_t SequenceBlocks(const ParallelPlan& plan, int length, int steps, int resume_points) {
  std::int64_t blocks = 0;
  for (const CacheGroup& group : plan.layout.cache.groups) {
    std::int64_t items = CeilDiv(length, kPageTokens);
    if (group.kind == CacheKind::kWindow) {
      items = std::min(items, group.WindowPages(steps * plan.layout.limits.max_tokens) +
                                  std::int64_t{resume_points} * group.WindowPages(0));
    }
    if (group.kind == CacheKind::kState) items = 1 + steps + resume_points;
    blocks += items * group.blocks;
  }
  return blocks;
}

std::optional<std::int64_t> AdvisedExpertMemory(const ParallelPlan& plan, std::span<const Resources> ranks) {
  if (plan.options.device == "cuda" && !plan.options.cpu_moe) return std::nullopt;
  const std::vector<std::int64_t> budgets = Budgets(plan, ranks, std::vector<std::int64_t>(ranks.size()));
  std::int64_t least = kEndlessBytes;
  for (int rank = 0; rank < Count(ranks); ++rank) {
    const Role& role = plan.roles[rank];
    const std::int64_t cache =
        plan.options.kv_cache_memory_bytes.value_or(LeastBlocks(plan) * plan.BytesOf(role).block);
    const std::int64_t left = budgets[rank] - (role.attends() ? cache : 0);
    if (left < 0) return std::nullopt;
    if (plan.HoldsExperts(role))
      least = std::min(least, left - (plan.source.expert_memory ? 0 : plan.ReadAheadBytes()));
  }
  // A quarter is left for a longer context and for other programs. Two digits are easier to copy.
  std::int64_t unit = 1;
  while (least / 4 * 3 / unit >= 100) unit *= 10;
  const std::int64_t advised = least / 4 * 3 / unit * unit;
  return advised >= plan.LargestShardBytes() ? std::optional(advised) : std::nullopt;
}

Placement PlaceFreely(const ParallelPlan& plan, std::span<const Resources> ranks) {
  return Place(plan, ranks, std::vector(ranks.size(), kEndlessBytes)).value_or(Placement());
}

std::int64_t AmpleBlocks(const ParallelPlan& plan, int length) {
  return DraftBlocks(plan) +
         SequenceBlocks(plan, length, Count(plan.layout.stages),
                        plan.options.enable_prefix_caching ? ResumePoints::kMostSpecial : 0);
}

std::int64_t WantedBlocks(const ParallelPlan& plan, std::int64_t block_bytes, std::int64_t default_blocks) {
  const EngineOptions& options = plan.options;
  const std::int64_t least = LeastBlocks(plan);
  const std::int64_t budget =
      options.kv_cache_memory_bytes.value_or(std::max(default_blocks, least) * block_bytes);
  if (budget < least * block_bytes) {
    Fail<InvalidArgumentError>("kv_cache_memory_bytes is {}, but {} needs {}", budget,
                               options.max_model_len
                                   ? fmt::format("max_model_len = {}", *options.max_model_len)
                                   : "the shortest sequence",
                               least * block_bytes);
  }
  const std::int64_t per_sequence =
      AmpleBlocks(plan, options.max_model_len.value_or(plan.config.max_positions));
  return std::min({budget / block_bytes, per_sequence * options.max_num_seqs, std::max(least, kMaxBlocks)});
}

int LongestSequence(const ParallelPlan& plan, std::int64_t blocks) {
  int low = 1;
  int high = std::min(plan.options.max_model_len.value_or(plan.config.max_positions), kMaxLength);
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    SequenceBlocks(plan, middle) <= blocks ? low = middle : high = middle - 1;
  }
  return low;
}

MemoryPlan PlanMemory(const ParallelPlan& plan, std::span<const Resources> ranks) {
  std::vector<std::int64_t> block_bytes;
  for (const Role& role : plan.roles) block_bytes.push_back(plan.BytesOf(role).block);
  const std::int64_t largest_block = std::ranges::max(block_bytes);
  const std::vector<std::int64_t> free_bytes = ExpertBytes(plan, ranks);
  const std::vector<std::int64_t> budgets = Budgets(plan, ranks, free_bytes);
  const auto room_beside = [&](std::int64_t blocks) {
    std::vector<std::int64_t> room = budgets;
    for (int rank = 0; rank < Count(room); ++rank)
      room[rank] = plan.ExpertRoom(plan.roles[rank], room[rank] - blocks * block_bytes[rank]);
    return room;
  };

  // The KV cache gets half of what the weights leave, and the rest is for experts that lose their rank. If a
  // rank is too small for its share of the experts, the share shrinks and not the cache.
  const std::int64_t spare =
      std::reduce(budgets.begin(), budgets.end()) - std::reduce(free_bytes.begin(), free_bytes.end());
  std::int64_t half = spare / 2 / std::reduce(block_bytes.begin(), block_bytes.end());
  for (int rank = 0; rank < Count(ranks); ++rank) {
    const std::int64_t own = budgets[rank] - free_bytes[rank];
    if (block_bytes[rank] > 0)
      half = std::min(half, std::max(own / 2, budgets[rank] / 16) / block_bytes[rank]);
  }
  const std::int64_t blocks = WantedBlocks(plan, largest_block, half);

  MemoryPlan memory_plan{.blocks = static_cast<int>(blocks), .expert_room = room_beside(blocks)};
  std::optional<Placement> placement = Place(plan, ranks, memory_plan.expert_room);
  if (!placement && !Place(plan, ranks, room_beside(0))) RefuseWeights(plan, ranks, free_bytes);
  if (!placement) {
    Fail<OutOfMemoryError>(
        "a KV cache of {} per rank does not fit in memory: the weights leave {}{}; lower {}",
        FormatBytes(blocks * largest_block), FormatBytes(spare / Count(ranks)),
        ShortestRank(plan, ranks, free_bytes, blocks),
        plan.options.kv_cache_memory_bytes ? "kv_cache_memory_bytes" : "max_model_len");
  }
  memory_plan.placement = std::move(*placement);
  memory_plan.max_model_len = LongestSequence(plan, blocks);
  return memory_plan;
}

MemoryPlan FitToMemory(ParallelPlan& plan, std::span<const Resources> ranks) {
  try {
    return PlanMemory(plan, ranks);
  } catch (const OutOfMemoryError&) {
    if (plan.layout.stages.size() == 1) throw;
  }
  std::vector<double> stage_memory(plan.layout.stages.size(), 1);
  for (int rank = 0; rank < Count(ranks); ++rank) {
    const auto sharers = std::ranges::count(ranks, ranks[rank].memory_pool, &Resources::memory_pool);
    const Role& role = plan.roles[rank];
    const std::int64_t fixed =
        plan.BytesOf(role).working + (plan.HoldsExperts(role) ? plan.source.expert_memory.value_or(0) : 0);
    stage_memory[role.stage] += std::max<std::int64_t>(0, ranks[rank].memory / sharers - fixed);
  }
  plan.CutByMemory(stage_memory);
  return PlanMemory(plan, ranks);
}

}  // namespace moiety
