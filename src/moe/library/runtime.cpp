#include "moe/library/runtime.h"

#include <numeric>

#include "base/host.h"
#include "base/require.h"
#include "base/topology.h"
#include "ops/cpu/cpu_device.h"
#include "ops/gpus.h"

namespace moiety::moe {
namespace {

int CheckedThreads(std::optional<int> threads) {
  if (threads) RequireRange("threads", *threads, 1, 1024);
  if (threads) return *threads;
  const int cores = Topology().Spread(1).front().threads();
  return std::min(cores, CpuQuota().value_or(cores));
}

// Throws unless all ranks have these terms. Returns whether all have a MoeRunner for them already.
bool Agree(const ep::Group& group, const std::string& terms, bool has_runner) {
  std::vector<int> everyone(group.size);
  std::iota(everyone.begin(), everyone.end(), 0);
  const std::vector<std::string> all = group.Gather((has_runner ? '+' : '-') + terms, everyone);
  for (int rank = 0; rank < group.size; ++rank) {
    if (rank >= Count(all) || all[rank].empty())
      Fail<RankError>("rank {} did not come to make the MoE layer", rank);
    if (all[rank].substr(1) != terms)
      Fail<InvalidArgumentError>("rank {} has {}, but rank {} has {:.300}", group.rank, terms, rank,
                                 all[rank].substr(1));
    has_runner &= all[rank].front() == '+';
  }
  return has_runner;
}

}  // namespace

std::shared_ptr<Runtime> MakeRuntime(const RuntimeOptions& options) {
  return std::make_shared<Runtime>(options);
}

Runtime::Runtime(const RuntimeOptions& chosen)
    : options(chosen),
      reduces_(ParseChoice<bool>("mode", options.mode, {{"all_to_all", false}, {"all_reduce", true}})),
      expert_sets_(options.expert_parallel_size.value_or(options.group.size)),
      precision_(WeightOptions::Parse(options.dtype, {}, "auto").precision),
      dispatch_type_(ParseDispatchType(options.dispatch_dtype, precision_)),
      pool_(CheckedThreads(options.threads)),
      device_(options.gpu ? OpenGpu(*options.gpu, precision_)
                          : std::unique_ptr<Device>(
                                std::make_unique<cpu::CpuDevice>(pool_, precision_, cpu::ChooseIsa()))) {
  const ep::Group& group = options.group;
  RequireRange("the group's size", group.size, 1, ep::kMaxRanks);
  RequireRange("the rank", group.rank, 0, group.size - 1);
  Require(group.size == 1 || group.all_gather, "the group's all_gather", "unset", "a function");
  Require(expert_sets_ > 0 && group.size % expert_sets_ == 0, "expert_parallel_size", expert_sets_,
          fmt::format("a divisor of the {} ranks", group.size));
  RequireRange("max_tokens", options.max_tokens, 1, 1 << 20);
}

std::shared_ptr<void> Runtime::Follow(void* stream) const {
  Accelerator* gpu = device_->accelerator();
  return gpu == nullptr ? nullptr : gpu->Follow(stream);
}

std::shared_ptr<MoeRunner> Runtime::RunnerFor(const MoeConfig& config, int slices) {
  const int owners = reduces_ ? 1 : options.group.size;
  const ExchangeShape shape{
      owners, options.max_tokens, config.hidden,          config.router.top_k, config.router.experts,
      slices, dispatch_type_,     StorageType(precision_)};
  RequireRange("max_tokens", shape.max_tokens, 1,
               static_cast<int>(kMaxAssignments / owners / shape.top_k / slices));
  const std::string terms = fmt::format(
      "hidden {}, {} of {} experts in {} slices, {} with expert_parallel_size {}, max_tokens {}, dtype {}, "
      "dispatch_dtype {}",
      shape.hidden, shape.top_k, shape.experts, slices, options.mode, expert_sets_, shape.max_tokens,
      options.dtype, options.dispatch_dtype);
  std::shared_ptr<MoeRunner>& runner = runners_[terms];
  if (!Agree(options.group, terms, runner && runner->in_step()))
    runner = std::make_shared<MoeRunner>(*device_, options, shape, reduces_);
  return runner;
}

Placement Runtime::Place(int experts, int slices) const {
  std::vector<ExpertGroup> sets(expert_sets_, {.capacity = experts});
  for (int rank = 0; rank < options.group.size; ++rank)
    sets[rank * expert_sets_ / options.group.size].ranks.push_back(rank);
  Placement placement({experts}, slices);
  placement.Deal({0, 1}, sets);
  return placement;
}

std::shared_ptr<const Layer::Impl> Runtime::Load(std::shared_ptr<Runtime> runtime, Checkpoint& checkpoint,
                                                 const MoeConfig& config, int layer,
                                                 const Quantization& quantization) {
  Runtime& self = *runtime;
  const std::lock_guard lock(self.mutex);
  const ep::Group& group = self.options.group;
  const auto options =
      WeightOptions::Parse(self.options.dtype, quantization.weights, quantization.activation_dtype);
  const Split shared_split = self.reduces_ ? Split{group.rank, group.size} : Split();
  WeightLoader counter(checkpoint, options);
  const MoeLayer counted(config, layer, shared_split, counter);
  const int slices = std::min(group.size / self.expert_sets_, CeilDiv(config.width, counter.granule()));
  // Connects before loading the weights, so that the ranks meet while they are still in step.
  std::shared_ptr<MoeRunner> runner = self.RunnerFor(config, slices);

  const Placement placement = self.Place(config.router.experts, slices);
  std::vector<ExpertShard> own;
  std::vector<LayerRoutes> routes(layer + 1);
  for (const ExpertShard& shard : placement.Shards({0, 1})) {
    const int rank = placement.Copies(shard).front();
    if (rank == group.rank) own.push_back({layer, shard.expert, shard.slice});
    // In all_reduce mode, a rank's exchange is with itself alone.
    routes[layer].ranks.push_back(!self.reduces_ ? rank : rank == group.rank ? 0 : -1);
  }

  std::atomic<std::int64_t> loaded{0};
  const WeightLoader::Destination destination{self.device_.get(), &self.pool_, &loaded};
  DeviceMemory memory = self.device_->Allocate(counter.bytes());
  WeightLoader loader(checkpoint, options, destination, memory.bytes);
  const MoeLayer moe(config, layer, shared_split, loader);
  WeightSource source{checkpoint, options};
  LoadedShards shards = LoadShards({source, config, slices}, own, destination);
  Experts experts(*self.device_, shards, routes, slices);
  auto weights = std::make_shared<LayerWeights>(
      LayerWeights{config, layer, std::move(memory), moe, std::move(shards), std::move(experts)});
  return std::make_shared<Layer::Impl>(
      Layer::Impl{std::move(runtime), std::move(runner), std::move(weights)});
}

}  // namespace moiety::moe
