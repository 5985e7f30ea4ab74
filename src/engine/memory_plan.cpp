#include "engine/memory_plan.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/error.h"
#include "moe/balance.h"

namespace moiety {
namespace {

// Keeps a cache's row numbers within an int for any head count.
constexpr std::int64_t kMaxPages = (1 << 17) - 1;
constexpr std::int64_t kEndless = std::int64_t{1} << 52;

// Returns the fewest KV pages that will do: enough for max_model_len if that is set, else one.
std::int64_t LeastPages(const ParallelPlan& plan) {
  const int length = plan.options.max_model_len.value_or(1);
  if (length > plan.config.max_positions) {
    Fail<InvalidArgumentError>(
        "max_model_len is {}, but the model's max_position_embeddings, with any rope_scaling, is {}", length,
        plan.config.max_positions);
  }
  if (length > kMaxPages * kPageTokens) {
    Fail<InvalidArgumentError>("max_model_len is {}, but the limit is {}", length, kMaxPages * kPageTokens);
  }
  return CeilDiv(length, kPageTokens);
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
  Placement placement(plan.config.experts_per_layer, plan.layout.expert_slices);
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

std::vector<std::int64_t> ExpertBytes(const ParallelPlan& plan, const Placement& placement) {
  std::vector<std::int64_t> bytes;
  for (const std::vector<ExpertShard>& shards : placement.ShardsByRank(Count(plan.roles))) {
    bytes.push_back(plan.BytesOf(shards));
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

[[noreturn]] void RefuseWeights(const ParallelPlan& plan, std::span<const Resources> ranks,
                                const std::vector<std::int64_t>& expert_bytes) {
  RoleBytes total{std::reduce(expert_bytes.begin(), expert_bytes.end())};
  std::map<int, std::int64_t> pools;
  std::string cramped;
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
  const bool can_shrink = !plan.source.weights.quantization && plan.config.storage.quantization.empty();
  Fail<OutOfMemoryError>(
      "{} does not fit in memory: on {} rank{} it needs at least {} for weights and {} to work in, and {} is "
      "available{}{}",
      plan.source.folder, ranks.size(), ranks.size() == 1 ? "" : "s", FormatBytes(total.weights),
      FormatBytes(total.working), FormatBytes(available), cramped,
      can_shrink ? "; int8 quantization would halve 16-bit weights" : "");
}

}  // namespace

Placement PlaceFreely(const ParallelPlan& plan, std::span<const Resources> ranks) {
  return Place(plan, ranks, std::vector(ranks.size(), kEndless)).value_or(Placement());
}

std::int64_t WantedPages(const ParallelPlan& plan, std::int64_t page_bytes, std::int64_t default_pages) {
  const EngineOptions& options = plan.options;
  const std::int64_t least = LeastPages(plan);
  const std::int64_t budget =
      options.kv_cache_memory_bytes.value_or(std::max(default_pages, least) * page_bytes);
  if (budget < least * page_bytes) {
    Fail<InvalidArgumentError>(
        "kv_cache_memory_bytes is {}, but {} needs {}", budget,
        options.max_model_len ? fmt::format("max_model_len = {}", *options.max_model_len) : "one page",
        least * page_bytes);
  }
  const std::int64_t per_sequence =
      CeilDiv(options.max_model_len.value_or(plan.config.max_positions), kPageTokens);
  return std::min({budget / page_bytes, per_sequence * options.max_num_seqs, kMaxPages});
}

MemoryPlan PlanMemory(const ParallelPlan& plan, std::span<const Resources> ranks) {
  std::vector<std::int64_t> page_bytes;
  for (const Role& role : plan.roles) page_bytes.push_back(plan.BytesOf(role).page);
  const std::int64_t largest_page = std::ranges::max(page_bytes);
  const std::vector<std::int64_t> free_bytes = ExpertBytes(plan, PlaceFreely(plan, ranks));
  const std::vector<std::int64_t> budgets = Budgets(plan, ranks, free_bytes);
  const auto room_beside = [&](std::int64_t pages) {
    std::vector<std::int64_t> room = budgets;
    for (int rank = 0; rank < Count(room); ++rank) room[rank] -= pages * page_bytes[rank];
    return room;
  };

  // The KV cache gets half of what the weights leave, and the rest is for experts that lose their rank. If a
  // rank is too small for its share of the experts, the share shrinks and not the cache.
  const std::int64_t spare =
      std::reduce(budgets.begin(), budgets.end()) - std::reduce(free_bytes.begin(), free_bytes.end());
  std::int64_t half = spare / 2 / std::reduce(page_bytes.begin(), page_bytes.end());
  for (int rank = 0; rank < Count(ranks); ++rank) {
    const std::int64_t own = budgets[rank] - free_bytes[rank];
    if (page_bytes[rank] > 0) half = std::min(half, std::max(own / 2, budgets[rank] / 16) / page_bytes[rank]);
  }
  const std::int64_t pages = WantedPages(plan, largest_page, half);

  MemoryPlan memory_plan{.pages = static_cast<int>(pages), .expert_room = room_beside(pages)};
  std::optional<Placement> placement = Place(plan, ranks, memory_plan.expert_room);
  if (!placement && !Place(plan, ranks, budgets)) RefuseWeights(plan, ranks, free_bytes);
  if (!placement) {
    Fail<OutOfMemoryError>("a KV cache of {} per rank does not fit in memory: the weights leave {}; lower {}",
                           FormatBytes(pages * largest_page), FormatBytes(spare / Count(ranks)),
                           plan.options.kv_cache_memory_bytes ? "kv_cache_memory_bytes" : "max_model_len");
  }
  memory_plan.placement = std::move(*placement);
  memory_plan.max_model_len = std::min(plan.options.max_model_len.value_or(plan.config.max_positions),
                                       memory_plan.pages * kPageTokens);
  return memory_plan;
}

}  // namespace moiety
