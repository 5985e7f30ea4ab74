#include "engine/worker/loader.h"

#include <sstream>
#include <utility>

#include "engine/cache_keys.h"

namespace moiety {

// A digest of several tensors lists them all.
void ShowNames(const Checkpoint& checkpoint, WeightDigests& digests) {
  for (WeightDigest& digest : digests) {
    std::istringstream words(std::exchange(digest.tensor, ""));
    for (std::string word; words >> word;)
      digest.tensor.append(digest.tensor.empty() ? "" : " ").append(checkpoint.ShownName(word));
  }
}

Loader::Loader(const ModelSource& source, const ModelConfig& config, Checkpoint checkpoint, Device& device,
               std::atomic<std::int64_t>& loaded, std::atomic<std::int64_t>& cached)
    : source_(source),
      config_(config),
      checkpoint_(std::move(checkpoint)),
      device_(device),
      loaded_(loaded),
      cached_(cached) {}

void Loader::Start(Job job) {
  thread_ = std::jthread([this, job = std::move(job)] {
    try {
      result_ = Run(job);
    } catch (const std::exception&) {
      error_ = std::current_exception();
    }
    done_ = true;
    wake_.Set();
  });
}

WeightSource& Loader::Open(bool reopens) {
  if (weights_ && !reopens) return *weights_;
  weights_.reset();
  if (reopens) checkpoint_ = source_.Open(config_);
  WeightSource& weights = weights_.emplace(checkpoint_, source_.weights);
  if (!source_.weight_cache_dir.empty()) {
    weights.cache = std::make_shared<CacheFolder>(WeightCacheFolder(source_, device_.kernels()),
                                                  CacheFolder::Access::kDirect);
    weights.cache_key = WeightCacheKey(source_, device_.kernels(), checkpoint_.Identity());
  }
  return weights;
}

Loader::Result Loader::Run(const Job& job) {
  Result result;
  if (source_.expert_memory) {
    for (const ExpertShard& shard : job.shards) result.shards.try_emplace(shard);
    if (weights_) return result;
  }
  WeightSource& weights = Open(job.reopens);
  ThreadPool pool(job.threads);
  const WeightLoader::Destination destination{&device_, &pool, &loaded_, &cached_};
  if (const std::optional<ModelShare>& share = job.share) {
    WeightLoader counter(weights.checkpoint, weights.options);
    const ModelWeights counted(config_, *share, counter);
    result.memory = PartLoad::Allocate(device_, counter.bytes());
    PartLoad load(weights, destination, DenseWeightsName(source_, share->layers, share->split),
                  result.memory);
    result.report.role = load.Finish([&](WeightLoader& loader) {
      result.weights = std::make_unique<ModelWeights>(config_, *share, loader);
    });
    load.AwaitWrite();
  }
  if (source_.expert_memory) {
    result.expert_source = &weights;
  } else {
    result.shards = LoadShards({weights, config_.moe, job.slices}, job.shards, destination);
    for (auto& [shard, held] : result.shards)
      result.report.shards.emplace_back(shard, std::move(held.digests));
  }
  ShowNames(weights.checkpoint, result.report.role);
  for (auto& [shard, digests] : result.report.shards) ShowNames(weights.checkpoint, digests);
  result.report.reads = std::exchange(weights.reads, {});
  return result;
}

std::optional<Loader::Result> Loader::Take() {
  if (!done_.exchange(false)) return std::nullopt;
  thread_.join();
  wake_.Clear();
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  return std::exchange(result_, {});
}

}  // namespace moiety
