#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "base/wake_signal.h"
#include "engine/messages.h"
#include "model/weights.h"
#include "moe/loaded_shards.h"

namespace moiety {

// Gives the digests the names by which a mismatch is reported.
void ShowNames(const Checkpoint& checkpoint, WeightDigests& digests);

// A background loader of weights. It has threads of its own, so that a rank serves meanwhile, and runs one
// job at a time.
class Loader {
 public:
  // A load request: expert shards, and optionally the rank's share of the other weights.
  struct Job {
    std::optional<ModelShare> share;
    std::vector<ExpertShard> shards;
    int slices = 1;
    int threads = 1;
    bool reopens = false;
  };
  // The weights that a job has loaded.
  struct Result {
    std::unique_ptr<ModelWeights> weights;
    DeviceMemory memory;  // Backs `weights`.
    LoadedShards shards;  // Without weights, if experts are loaded on demand.
    Loaded report;        // The digests of all of the above.
    // Set by the first job if experts are loaded on demand. No later job uses it.
    WeightSource* expert_source = nullptr;
  };

  // The counters rise with the bytes that are loaded, and with those written to the weight cache.
  Loader(const ModelSource& source, const ModelConfig& config, Checkpoint checkpoint, Device& device,
         std::atomic<std::int64_t>& loaded, std::atomic<std::int64_t>& cached);

  void Start(Job job);
  // Returns a file descriptor that is readable while a result is waiting.
  int wake_fd() const { return wake_.fd(); }
  // Returns the job's result, or nothing if no job has finished. Rethrows what the job threw.
  std::optional<Result> Take();

 private:
  Result Run(const Job& job);
  WeightSource& Open(bool reopens);

  const ModelSource& source_;
  const ModelConfig& config_;
  Checkpoint checkpoint_;  // Kept between jobs: an open file survives its removal.
  std::optional<WeightSource> weights_;
  Device& device_;
  std::atomic<std::int64_t>& loaded_;
  std::atomic<std::int64_t>& cached_;

  WakeSignal wake_;
  std::atomic<bool> done_{false};
  Result result_;
  std::exception_ptr error_;
  std::jthread thread_;
};

}  // namespace moiety
