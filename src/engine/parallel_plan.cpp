#include "engine/parallel_plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/log.h"
#include "base/require.h"
#include "base/topology.h"
#include "engine/coordinator/kv_transfers.h"
#include "engine/validation.h"
#include "ep/exchange.h"
#include "model/workspace.h"
#include "moe/expert_cache.h"
#include "moe/ffn_weights.h"
#include "moiety/group.h"
#include "ops/gpus.h"

namespace moiety {
namespace {

// The memory allowed for a worker's code, libraries and scratch space.
constexpr std::int64_t kProcessBytes = 32 << 20;
// The GPU memory allowed for lazily loaded kernels, CUDA graphs, the other communicators' buffers and the
// allocator's rounding.
constexpr std::int64_t kGpuSlackBytes = 256 << 20;

// The longest drafts, unless the options say. Past 32 positions a step is bound by arithmetic. Heads are
// trained to predict one token, and lose accuracy with each further one.
constexpr int kUsualMatchDraft = 31;
constexpr int kUsualMtpDraft = 3;

DraftMethod DraftMethodOf(const EngineOptions& options) {
  const SpeculativeConfig& config = options.speculative_config;
  // Whoever turns off the prefix cache does not want one request to speed up another.
  const DraftMethod usual = options.enable_prefix_caching ? DraftMethod::kSuffix : DraftMethod::kNgram;
  const auto method = ParseChoice<DraftMethod>("the method of speculative_config", config.method,
                                               {{"auto", usual},
                                                {"ngram", DraftMethod::kNgram},
                                                {"suffix", DraftMethod::kSuffix},
                                                {"mtp", DraftMethod::kMtp}});
  return config.num_speculative_tokens == 0 ? DraftMethod::kNgram : method;
}

// A kernel would refuse such a head only in the first step, which would end its rank.
void RequireHeadsThatFitOnGpu(const ModelConfig& config) {
  const auto require = [](std::string_view what, int cols, int most) {
    if (cols > most)
      Fail<InvalidArgumentError>("device is 'cuda', where {} may have {} columns, not {}", what, most, cols);
  };
  const auto widest = []<class Mixer>(const Mixer& mixer) {
    if constexpr (std::is_same_v<Mixer, MlaConfig>) {
      return std::max(std::max(mixer.latent_cols, mixer.nope_cols) + mixer.rope_cols, mixer.value_cols);
    } else if constexpr (std::is_same_v<Mixer, DeltaConfig>) {
      return 0;
    } else {
      return mixer.head_cols;
    }
  };
  for (const LayerSpec& spec : config.specs) {
    require("an attention head", std::visit(widest, spec.mixer), kMostGpuHeadCols);
    if (spec.indexer() != nullptr) require("an indexer's head", spec.indexer()->head_cols, kMostGpuIndexCols);
  }
}

// Returns whether `quantization` has one of vLLM's names for a stored format, which ask for no conversion.
bool NamesStoredFormat(const EngineOptions& options) {
  constexpr std::array kPrefixes = {"auto-round",         "auto_round", "awq",   "compressed-tensors",
                                    "compressed_tensors", "fbgemm_fp8", "gguf",  "gptq",
                                    "modelopt",           "moe_wna16",  "mxfp4", "mxfp8"};
  return std::ranges::any_of(
      kPrefixes, [&](const char* prefix) { return options.quantization.value_or("").starts_with(prefix); });
}

// Tells GGUF from the other formats, but not those from each other: vLLM has several names for most of them.
bool IsStoredAs(bool wants_gguf, const ModelSource& source, const ModelConfig& config) {
  std::error_code ignored;
  const bool is_gguf = !std::filesystem::is_directory(source.path, ignored);
  return is_gguf ? wants_gguf : !wants_gguf && !config.storage.quantization.empty();
}

ModelSource SourceFor(const EngineOptions& options) {
  ValidateOptions(options);
  const auto routing = ParseChoice<ForcedRouting>("routing", options.routing,
                                                  {{"model", ForcedRouting::kNone},
                                                   {"balanced", ForcedRouting::kBalanced},
                                                   {"random", ForcedRouting::kRandom}});
  auto weights =
      WeightOptions::Parse(options.dtype, NamesStoredFormat(options) ? std::nullopt : options.quantization,
                           options.activation_dtype);
  weights.fp8_cache = ParseChoice<bool>("kv_cache_dtype", options.kv_cache_dtype,
                                        {{"auto", false}, {"fp8", true}, {"fp8_e4m3", true}});
  return {.path = absolute(options.model).string(),
          .dummy = ParseChoice<bool>("load_format", options.load_format, {{"auto", false}, {"dummy", true}}),
          .layers = options.num_layers,
          .routing = routing,
          .weights = weights,
          .dispatch_type = ParseDispatchType(options.dispatch_dtype, weights.precision),
          .has_mtp_head = DraftMethodOf(options) == DraftMethod::kMtp,
          .expert_memory = options.expert_memory_bytes,
          .weight_cache_dir = options.weight_cache_dir ? absolute(*options.weight_cache_dir).string() : "",
          .overrides = options.hf_overrides};
}

// Stages are balanced for a decode step of kTypicalTokens. A CPU does about four multiply-adds in the time
// that it reads a weight, and sampling costs as much as a GEMM with some hundreds of inputs.
constexpr double kTypicalTokens = 16;
constexpr double kProductsPerRead = 4;
constexpr int kSamplingInputs = 768;

// Returns the cost of some weights in a typical decode step, in units of the time to read one weight.
double StepCost(double weights, double share_per_token = 1) {
  const double read = 1 - std::pow(1 - share_per_token, kTypicalTokens);
  return weights * std::max(read, kTypicalTokens * share_per_token / kProductsPerRead);
}

// Cuts `costs` into a consecutive, non-empty range for each of `shares`, so that the largest ratio of a
// range's sum to its share is minimal.
std::vector<Range> CutEvenly(const std::vector<double>& costs, std::span<const double> shares) {
  const int parts = Count(shares);
  const auto cut = [&](double limit) {
    std::vector<Range> runs = {{0, 0}};
    double sum = 0;
    for (int i = 0; i < Count(costs); ++i) {
      const bool needed_later = Count(costs) - i <= parts - Count(runs);
      if (i > 0 && (sum + costs[i] > limit * shares[std::min(Count(runs), parts) - 1] || needed_later)) {
        runs.push_back({i, 0});
        sum = 0;
      }
      sum += costs[i];
      ++runs.back().count;
    }
    return runs;
  };
  double low = 0;
  double high = 2 * std::reduce(costs.begin(), costs.end()) / std::ranges::max(shares);
  while (Count(cut(high)) > parts) high *= 2;
  for (int i = 0; i < 50; ++i) (Count(cut((low + high) / 2)) > parts ? low : high) = (low + high) / 2;
  return cut(high);
}

std::int64_t Largest(const std::vector<std::vector<std::int64_t>>& by_layer) {
  std::int64_t largest = 0;
  for (const std::vector<std::int64_t>& slices : by_layer)
    largest = std::max(largest, std::ranges::max(slices));
  return largest;
}

}  // namespace

ParallelPlan::ParallelPlan(const EngineOptions& chosen, Inspect inspect)
    : options(chosen),
      draft_method(DraftMethodOf(chosen)),
      source(SourceFor(chosen)),
      config(source.ReadConfig()),
      kv_cache_dir(chosen.kv_cache_dir ? absolute(*chosen.kv_cache_dir) : "") {
  if (options.device == "cuda") RequireHeadsThatFitOnGpu(config);
  if (NamesStoredFormat(options) && !IsStoredAs(options.quantization == "gguf", source, config)) {
    Fail<InvalidArgumentError>(
        "quantization is {}, but {} is not stored in that format; int8 or int4 quantises it while loading",
        Quoted(options.quantization.value_or("")), source.path);
  }
  ChooseGrid();
  const bool has_files = inspect == Inspect::kTensors && !source.dummy;
  Storage smallest = config.storage;
  smallest.floats = DType::kBF16;
  Checkpoint checkpoint =
      has_files || source.dummy ? source.Open(config) : Checkpoint::Dummy(source.path, std::move(smallest));
  if (config.tied_embeddings && HasOwnHead(config, checkpoint)) {
    LogWarning(
        fmt::format("{}: config.json has tie_word_embeddings, but the stored lm_head differs from the "
                    "embedding, so the stored one is used",
                    source.path));
    source.unties_head = true;
    config = source.ReadConfig();
  }
  for (const TokenId token : options.extra_end_tokens) {
    if (std::ranges::count(config.end_tokens, token) == 0) config.end_tokens.push_back(token);
  }
  WeightLoader counter(checkpoint, source.weights);
  layout.expert_slices = std::min(group_size, CeilDiv(config.moe.width, counter.granule()));
  CheckReplicas(replicas);
  CutLayers(checkpoint);
  AssignRoles();
  Measure(checkpoint);
  if (inspect == Inspect::kTensors && source.expert_memory && *source.expert_memory < LargestShardBytes()) {
    Fail<InvalidArgumentError>("expert_memory_bytes is {}, but it must hold one expert, which takes {}",
                               *source.expert_memory, LargestShardBytes());
  }
  if (has_files || config.storage.spare_tensors) {
    for (const ExpertShard& shard : Placement(config.experts_per_layer(), 1).Shards({0, config.layers()})) {
      LoadExpert(counter, config.moe, shard, 1);
    }
  }
  if (has_files && source.weights.quantization && counter.has_integer_experts()) {
    LogWarning(
        fmt::format("{}: the experts are quantised already, so quantization '{}' applies only to weights "
                    "that are stored as floats",
                    source.path, options.quantization.value_or("")));
  }
  checkpoint.CheckAllRequired(
      [&](const std::string& name) { return config.moe.LayerOf(name) < config.layers(); });
  fingerprint = Fingerprint::Of(source.path, checkpoint);
}

void ParallelPlan::ChooseGrid() {
  const bool has_flags = options.data_parallel_size || options.tensor_parallel_size ||
                         options.pipeline_parallel_size || options.expert_parallel_size;
  const int most_slices = std::min(config.most_slices(), config.vocab_size);
  const int slices =
      options.tensor_parallel_size.value_or(has_flags ? 1 : std::min(Topology().nodes(), most_slices));
  const int stages = options.pipeline_parallel_size.value_or(1);
  replicas = options.data_parallel_size.value_or(1);
  const int groups = options.expert_parallel_size.value_or(replicas);
  if (slices > most_slices) {
    Fail<InvalidArgumentError>(
        "tensor_parallel_size is {}, but the model has only {} {}", slices, most_slices,
        most_slices == config.most_slices() ? "attention heads, or groups of them, in some layer"
                                            : "tokens in its vocabulary");
  }
  if (stages > config.decoder_layers()) {
    Fail<InvalidArgumentError>("pipeline_parallel_size is {}, but the model has only {} layers", stages,
                               config.decoder_layers());
  }
  if (replicas * slices % groups != 0) {
    Fail<InvalidArgumentError>(
        "expert_parallel_size is {}, but it must divide data_parallel_size x "
        "tensor_parallel_size = {} x {}",
        groups, replicas, slices);
  }
  group_size = options.cpu_moe ? 1 : replicas * slices / groups;
  if (options.cpu_moe && options.expert_only_ranks == 0)
    options.expert_only_ranks = stages * Topology().nodes();
  if (options.cpu_moe)
    Require(options.expert_only_ranks >= stages, "expert_only_ranks", options.expert_only_ranks,
            "at least one for each stage, with cpu_moe");
  layout = {.stages = std::vector<Range>(stages),
            .tensor_slices = slices,
            .limits = {options.max_num_batched_tokens, options.max_num_seqs,
                       options.speculative_config.num_speculative_tokens.value_or(
                           config.has_mtp_head ? kUsualMtpDraft : kUsualMatchDraft)}};
}

void ParallelPlan::CheckReplicas(int count) const {
  const std::int64_t ranks =
      std::int64_t{count} * layout.tensor_slices * Count(layout.stages) + options.expert_only_ranks;
  if (ranks > ep::kMaxRanks) {
    Fail<InvalidArgumentError>("the layout has {} ranks, but the limit is {}", ranks, ep::kMaxRanks);
  }
  const int top_k = config.moe.router.top_k;
  const std::int64_t tokens = RoundUp(layout.limits.max_tokens, layout.tensor_slices);
  if (count * tokens * top_k * layout.expert_slices > kMaxAssignments) {
    Fail<InvalidArgumentError>(
        "{} replicas x max_num_batched_tokens = {} x {} experts per token x {} slices is above the limit of "
        "{}",
        count, layout.limits.max_tokens, top_k, layout.expert_slices, kMaxAssignments);
  }
}

void ParallelPlan::CutLayers(Checkpoint& checkpoint) {
  const std::int64_t table = std::int64_t{config.vocab_size} * config.hidden;
  const std::int64_t expert = std::int64_t{3} * config.hidden * config.moe.width;
  const RouterConfig& router = config.moe.router;
  WeightLoader head_counter(checkpoint, source.weights);
  ResidualLink::Load(config, 0, Sublayer::kHead, head_counter);
  parameters = active_parameters = (config.tied_embeddings ? 1 : 2) * table + head_counter.parameters();
  std::vector<double> costs;
  for (int layer = 0; layer < config.layers(); ++layer) {
    WeightLoader counter(checkpoint, source.weights);
    CacheSpecs caches;
    if (config.IsMtpBlock(layer)) MtpHead({config, layer, {}, counter, caches}, {0, config.vocab_size});
    const DecoderLayer whole({config, layer, {}, counter, caches});
    const int experts = config.specs[layer].experts;
    const std::int64_t always_read = counter.parameters() - counter.mapped_parameters();
    parameters += counter.parameters() + experts * expert;
    mapped_parameters += counter.mapped_parameters();
    active_parameters += always_read + std::min(experts, router.top_k) * expert;
    costs.push_back(StepCost(always_read) + StepCost(experts * expert, 1.0 * router.top_k / router.experts));
    dense_bytes_.push_back(counter.bytes());
  }
  costs.back() += StepCost(1.0 * config.vocab_size * (config.hidden + kSamplingInputs));
  CutStages(costs, std::vector(layout.stages.size(), 1.0));
}

void ParallelPlan::CutByMemory(std::span<const double> stage_memory) {
  std::vector<double> bytes(config.layers());
  // On demand, experts take the same memory in a stage of any length.
  const int copies = source.expert_memory ? 0 : options.expert_copies;
  for (int layer = 0; layer < config.layers(); ++layer)
    bytes[layer] = 1.0 * replicas * dense_bytes_[layer] + 1.0 * copies * ExpertBytes({layer, 1});
  CutStages(bytes, stage_memory);
  Checkpoint checkpoint = source.Open(config);
  MeasureRoles(checkpoint);
}

void ParallelPlan::CutStages(std::span<const double> layer_costs, std::span<const double> shares) {
  // The runs of layers that must stay in one stage: where each starts, and its cost.
  std::vector<int> starts;
  std::vector<double> costs;
  for (int layer = 0; layer < config.layers(); ++layer) {
    if (config.CanBeginStage(layer)) {
      starts.push_back(layer);
      costs.push_back(0);
    }
    costs.back() += layer_costs[layer];
  }
  if (layout.stages.size() > costs.size()) {
    Fail<InvalidArgumentError>(
        "pipeline_parallel_size is {}, but layers that share an indexer stay together, which allows only {}",
        layout.stages.size(), costs.size());
  }
  starts.push_back(config.layers());
  layout.stages = CutEvenly(costs, shares);
  for (Range& stage : layout.stages) stage = {starts[stage.first], starts[stage.end()] - starts[stage.first]};
}

Role ParallelPlan::NextExpertOnlyRole(std::span<const Role> present) const {
  const auto crowding = [&](int stage) {
    const std::vector<int> experts = config.experts_per_layer();
    const auto first = experts.begin() + layout.stages[stage].first;
    return std::reduce(first, first + layout.stages[stage].count, 0.0) /
           std::ranges::count_if(present,
                                 [&](const Role& role) { return role.stage == stage && HoldsExperts(role); });
  };
  int fullest = 0;
  for (int stage = 1; stage < Count(layout.stages); ++stage)
    fullest = crowding(stage) > crowding(fullest) ? stage : fullest;
  return {.stage = fullest};
}

void ParallelPlan::AssignRoles() {
  for (int replica = 0; replica < replicas; ++replica)
    std::ranges::copy(layout.ReplicaRoles(replica), back_inserter(roles));
  std::ranges::stable_sort(roles, {}, &Role::stage);
  const int attending = Count(roles);
  for (int i = 0; i < options.expert_only_ranks; ++i) roles.push_back(NextExpertOnlyRole(roles));

  const bool has_address = options.master_addr || options.master_port;
  local_ranks = options.local_ranks.value_or(has_address ? attending : Count(roles));
  if (local_ranks > Count(roles)) {
    Fail<InvalidArgumentError>("local_ranks is {}, but the layout has only {} ranks", local_ranks,
                               roles.size());
  }
  listens = has_address || local_ranks < Count(roles);
}

// Measures memory by building the model without its data.
void ParallelPlan::Measure(Checkpoint& checkpoint) {
  // The first slice has the most heads.
  WeightLoader all_layers(checkpoint, source.weights);
  const ModelWeights first_slice(config, {{0, config.layers()}, {0, layout.tensor_slices}}, all_layers);
  layout.cache = GroupCaches(first_slice.caches, source.cache_type());
  dense_bytes_.front() += first_slice.embedding.bytes() * layout.tensor_slices;
  dense_bytes_.back() += first_slice.head.bytes() * layout.tensor_slices;
  MeasureRoles(checkpoint);
  for (int layer = 0; layer < config.layers(); ++layer) {
    std::vector<std::int64_t>& slices = shard_bytes.emplace_back(layout.expert_slices);
    std::vector<std::int64_t>& stored = stored_shard_bytes.emplace_back(layout.expert_slices);
    for (int slice = 0; slice < Count(slices) && config.specs[layer].experts > 0; ++slice) {
      WeightLoader counter(checkpoint, source.weights);
      LoadExpert(counter, config.moe, {layer, 0, slice}, Count(slices));
      slices[slice] = counter.bytes();
      stored[slice] = ReadAhead(counter.extents()).bytes();
    }
  }
}

void ParallelPlan::MeasureRoles(Checkpoint& checkpoint) {
  const ModelLimits& limits = layout.limits;
  const std::int64_t float_row = SizeOf(DType::kF32) * config.hidden;
  role_bytes_.clear();
  for (const Range& layers : layout.stages) {
    std::vector<RoleBytes>& stage = role_bytes_.emplace_back();
    for (int slice = 0; slice < layout.tensor_slices; ++slice) {
      WeightLoader counter(checkpoint, source.weights);
      const ModelWeights weights(config, {layers, {slice, layout.tensor_slices}}, counter);
      Arena arena;
      const Workspace workspace(config, weights, limits, layout.cache, arena);
      // The all-reduce's outboxes, and the logits both in their own outbox and on the host.
      const std::int64_t rows = 2 * limits.max_tokens * float_row;
      const std::int64_t logits =
          weights.last_stage ? 2 * SizeOf(DType::kF32) * limits.max_logit_rows() * weights.vocabulary.count
                             : 0;
      const CacheMap cache(weights.caches, source.cache_type(), layout.cache);
      const bool has_own_embedding = weights.first_stage && !(weights.last_stage && config.tied_embeddings);
      stage.push_back({counter.bytes(), arena.used() + rows + logits, cache.block_bytes,
                       has_own_embedding ? weights.embedding.bytes() : 0});
    }
  }
}

std::int64_t ParallelPlan::GpuExchangeBytes() const {
  const int ranks = CeilDiv(Count(roles), Count(layout.stages));
  const bool all_are_mapped = !listens && !options.cpu_moe;
  return source.ExchangeFor(config, layout, replicas * layout.tensor_slices)
      .GpuBytes(ranks, all_are_mapped ? 0 : ranks - 1);
}

RoleBytes ParallelPlan::BytesOf(const Role& role) const {
  RoleBytes bytes = role.attends() ? role_bytes_[role.stage][role.slice] : RoleBytes();
  if (UsesGpu(role)) {
    bytes.working += GpuExchangeBytes() + kGpuSlackBytes;
    return bytes;
  }
  // The expert rows that the rank computes and those that it gets back, assuming an even share of each.
  const std::int64_t rows = std::int64_t{2} * CeilDiv(layout.limits.max_tokens, layout.tensor_slices) *
                            config.moe.router.top_k * layout.expert_slices;
  bytes.working += kProcessBytes + rows * RowBytes(source.result_type(), config.hidden);
  if (source.expert_memory && HoldsExperts(role)) bytes.working += ReadAheadBytes();
  if (options.kv_cache_dir && role.attends()) bytes.working += KvTransfers::kSavingBytes;
  return bytes;
}

std::int64_t ParallelPlan::ExpertBytes(Range layers) const {
  std::int64_t bytes = 0;
  for (int layer = layers.first; layer < layers.end(); ++layer)
    bytes += config.specs[layer].experts * std::reduce(shard_bytes[layer].begin(), shard_bytes[layer].end());
  return bytes;
}

// On demand, a rank can own any number of experts, and may come to own all of its stage's.
std::int64_t ParallelPlan::ExpertRoom(const Role& role, std::int64_t memory) const {
  if (!source.expert_memory || !HoldsExperts(role)) return memory;
  const std::int64_t left = memory - ResidentBytes(ExpertBytes(layout.stages[role.stage]));
  return left < 0 ? left : kEndlessBytes;
}

std::int64_t ParallelPlan::LargestShardBytes() const { return Largest(shard_bytes); }

std::int64_t ParallelPlan::ReadAheadBytes() const {
  return ExpertCache::kMissesInFlight * Largest(stored_shard_bytes);
}

std::int64_t ParallelPlan::BytesOf(std::span<const ExpertShard> shards) const {
  std::int64_t bytes = 0;
  for (const ExpertShard& shard : shards) bytes += shard_bytes[shard.layer][shard.slice];
  return bytes;
}

}  // namespace moiety
