#include "engine/layout.h"

#include <algorithm>

#include "base/error.h"
#include "base/host.h"
#include "model/model.h"

namespace moiety {
namespace {

// A worker's code, libraries and scratch memory.
constexpr std::int64_t kProcessBytes = 64 << 20;
// Keeps a cache's row numbers within an int for any head count.
constexpr std::int64_t kMaxPages = (1 << 17) - 1;
// The (token, slot) pairs that one rank can sort in a step.
constexpr std::int64_t kMaxAssignments = 1 << 21;

Layout BasicLayout(const EngineOptions& options, const ModelConfig& config) {
  Layout layout;
  layout.model = absolute(options.model).string();
  layout.precision = options.dtype == "float32" ? Precision::kFloat32 : Precision::kAuto;
  layout.quantization = options.quantization ? Quantization::kInt8 : Quantization::kNone;
  layout.ranks.resize(options.data_parallel_size);
  layout.limits = {options.max_num_batched_tokens, options.max_num_seqs};
  const RouterConfig& router = config.moe.router;
  layout.exchange = {options.data_parallel_size,
                     options.max_num_batched_tokens,
                     config.hidden,
                     router.top_k,
                     router.experts,
                     StorageType(layout.precision)};
  if (std::int64_t{layout.exchange.ranks} * layout.exchange.max_tokens * router.top_k > kMaxAssignments) {
    Fail<InvalidArgumentError>(
        "{} ranks x max_num_batched_tokens = {} x {} experts per token is above the limit of {}",
        layout.exchange.ranks, layout.exchange.max_tokens, router.top_k, kMaxAssignments);
  }
  return layout;
}

// Builds each rank's model without its data, and sets the layout's sizes. Returns what the ranks need
// besides their caches.
std::int64_t Measure(const ModelConfig& config, Checkpoint& checkpoint, std::int64_t available,
                     Layout& layout) {
  const int ranks = Count(layout.ranks);
  const Placement placement = Placement::Even(config.experts_per_layer, ranks);
  std::int64_t weight_bytes = 0;
  std::int64_t working_bytes = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    WeightLoader counter(checkpoint, layout.quantization);
    const ModelWeights weights(config, placement, rank, counter);
    Arena arena;
    const Workspace workspace(config, weights, layout.limits, arena);
    weight_bytes += layout.ranks[rank].weight_bytes = counter.bytes();
    working_bytes += arena.used() + layout.exchange.TypicalBytes() + kProcessBytes;
    layout.page_bytes = weights.PageBytes(StorageType(layout.precision));
  }
  if (weight_bytes + working_bytes > available) {
    const bool can_shrink = layout.quantization == Quantization::kNone && !config.fp8_block;
    Fail<OutOfMemoryError>(
        "{} does not fit in memory: on {} rank{} it needs at least {} for weights and {} to work in, and {} "
        "is "
        "available{}",
        layout.model, ranks, ranks == 1 ? "" : "s", FormatBytes(weight_bytes), FormatBytes(working_bytes),
        FormatBytes(available), can_shrink ? "; int8 quantization would halve 16-bit weights" : "");
  }
  return weight_bytes + working_bytes;
}

void SizeCache(const EngineOptions& options, const ModelConfig& config, std::int64_t spare_per_rank,
               Layout& layout) {
  const int length = options.max_model_len.value_or(config.max_positions);
  if (length > config.max_positions) {
    Fail<InvalidArgumentError>("max_model_len is {}, but the model's max_position_embeddings is {}", length,
                               config.max_positions);
  }
  const std::int64_t pages_per_sequence = CeilDiv(length, kPageTokens);
  // The least that will do: the length that was asked for, else one page.
  const std::int64_t least_pages = options.max_model_len ? pages_per_sequence : 1;
  if (least_pages > kMaxPages) {
    Fail<InvalidArgumentError>("max_model_len is {}, but the limit is {}", length, kMaxPages * kPageTokens);
  }
  const std::int64_t least_bytes = least_pages * layout.page_bytes;
  const std::int64_t budget =
      options.kv_cache_memory_bytes.value_or(std::max(spare_per_rank / 2, least_bytes));
  if (budget < least_bytes) {
    Fail<InvalidArgumentError>("kv_cache_memory_bytes is {}, but {} needs {}", budget,
                               options.max_model_len ? fmt::format("max_model_len = {}", length) : "one page",
                               least_bytes);
  }
  const std::int64_t pages =
      std::min({budget / layout.page_bytes, pages_per_sequence * options.max_num_seqs, kMaxPages});
  if (pages * layout.page_bytes > spare_per_rank) {
    Fail<OutOfMemoryError>("a KV cache of {} per rank does not fit in memory: the weights leave {}; lower {}",
                           FormatBytes(pages * layout.page_bytes), FormatBytes(spare_per_rank),
                           options.kv_cache_memory_bytes ? "kv_cache_memory_bytes" : "max_model_len");
  }
  layout.limits.pages = static_cast<int>(pages);
  layout.max_model_len = std::min(length, layout.limits.pages * kPageTokens);
}

void AssignCores(const EngineOptions& options, Layout& layout) {
  const int ranks = Count(layout.ranks);
  const std::vector<Affinity> affinities = Topology().Spread(ranks);
  const std::optional<int> quota = CpuQuota();
  for (int rank = 0; rank < ranks; ++rank) {
    const int cores = quota ? std::clamp(*quota / ranks, 1, affinities[rank].cores) : affinities[rank].cores;
    layout.ranks[rank].affinity = affinities[rank];
    layout.ranks[rank].threads = options.threads.value_or(cores);
  }
}

}  // namespace

void CheckWeightsCanFit(const EngineOptions& options, const ModelConfig& config,
                        std::int64_t available_memory) {
  Layout layout = BasicLayout(options, config);
  Checkpoint assumed = Checkpoint::Assumed(config.fp8_block);
  Measure(config, assumed, available_memory, layout);
}

Layout PlanLayout(const EngineOptions& options, const ModelConfig& config, std::int64_t available_memory) {
  CheckWeightsCanFit(options, config, available_memory);
  Layout layout = BasicLayout(options, config);
  Checkpoint checkpoint(options.model, config.fp8_block);
  const std::int64_t needed = Measure(config, checkpoint, available_memory, layout);
  SizeCache(options, config, (available_memory - needed) / Count(layout.ranks), layout);
  AssignCores(options, layout);
  return layout;
}

}  // namespace moiety
