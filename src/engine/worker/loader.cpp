#include "engine/worker/loader.h"

#include <sstream>
#include <utility>

namespace moiety {
namespace {

// Gives the digests the names by which a mismatch is reported. A digest of several tensors lists them all.
void ShowNames(const Checkpoint& checkpoint, WeightDigests& digests) {
  for (WeightDigest& digest : digests) {
    std::istringstream words(std::exchange(digest.tensor, ""));
    for (std::string word; words >> word;)
      digest.tensor.append(digest.tensor.empty() ? "" : " ").append(checkpoint.ShownName(word));
  }
}

}  // namespace

Loader::Loader(const ModelSource& source, const ModelConfig& config, Device& device,
               std::atomic<std::int64_t>& loaded)
    : source_(source), config_(config), device_(device), loaded_(loaded) {}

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

Loader::Result Loader::Run(const Job& job) {
  Checkpoint& checkpoint =
      checkpoint_ && !job.reopens ? *checkpoint_ : checkpoint_.emplace(source_.Open(config_));
  ThreadPool pool(job.threads);
  const WeightLoader::Destination destination{&device_, &pool, &loaded_};
  Result result;
  if (job.share) {
    WeightLoader counter(checkpoint, source_.weights);
    const ModelWeights counted(config_, *job.share, counter);
    result.memory = device_.Allocate(counter.bytes());
    WeightLoader loader(checkpoint, source_.weights, destination, result.memory.bytes);
    result.weights = std::make_unique<ModelWeights>(config_, *job.share, loader);
    result.report.role = loader.digests();
  }
  result.shards = LoadShards({checkpoint, source_.weights, config_.moe, job.slices}, job.shards, destination);
  for (auto& [shard, held] : result.shards) result.report.shards.emplace_back(shard, std::move(held.digests));
  ShowNames(checkpoint, result.report.role);
  for (auto& [shard, digests] : result.report.shards) ShowNames(checkpoint, digests);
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
