#include "engine/worker/loader.h"

#include <utility>

namespace moiety {

Loader::Loader(const ModelSource& source, const ModelConfig& config, Device& device,
               std::atomic<std::int64_t>& loaded)
    : source_(source), config_(config), checkpoint_(source.Open(config)), device_(device), loaded_(loaded) {}

void Loader::Start(Job job) {
  thread_ = std::jthread([this, job = std::move(job)] {
    try {
      Run(job);
    } catch (const std::exception&) {
      error_ = std::current_exception();
    }
    done_ = true;
    wake_.Set();
  });
}

void Loader::Run(const Job& job) {
  ThreadPool pool(job.threads);
  const WeightLoader::Destination destination{&device_, &pool, &loaded_};
  if (job.share) {
    WeightLoader counter(checkpoint_, source_.weights);
    const ModelWeights counted(config_, *job.share, counter);
    result_.memory = device_.Allocate(counter.bytes());
    WeightLoader loader(checkpoint_, source_.weights, destination, result_.memory.bytes);
    result_.weights = std::make_unique<ModelWeights>(config_, *job.share, loader);
  }
  result_.shards =
      LoadShards({checkpoint_, source_.weights, config_.moe, job.slices}, job.shards, destination);
}

std::optional<Loader::Result> Loader::Take() {
  if (!done_.exchange(false)) return std::nullopt;
  thread_.join();
  wake_.Clear();
  if (error_) std::rethrow_exception(error_);
  return std::exchange(result_, {});
}

}  // namespace moiety
