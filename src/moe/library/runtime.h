#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "moe/library/moe_runner.h"

namespace moiety::moe {

class Runtime {
 public:
  explicit Runtime(const RuntimeOptions& chosen);

  // Loads this rank's share of a layer, and connects the ranks if no layer of its shape has yet.
  static std::shared_ptr<const Layer::Impl> Load(std::shared_ptr<Runtime> runtime, Checkpoint& checkpoint,
                                                 const MoeConfig& config, int layer,
                                                 const Quantization& quantization);

  // While the result lives, a GPU works in the order of the caller's stream.
  [[nodiscard]] std::shared_ptr<void> Follow(void* stream) const;

  const RuntimeOptions options;
  std::mutex mutex;

 private:
  std::shared_ptr<MoeRunner> RunnerFor(const MoeConfig& config, int slices);
  Placement Place(int experts, int slices) const;

  bool reduces_;
  int expert_sets_;
  Precision precision_;
  DType dispatch_type_;
  ThreadPool pool_;
  std::unique_ptr<Device> device_;
  std::map<std::string, std::shared_ptr<MoeRunner>> runners_;  // By the words that the ranks agreed on.
};

struct Layer::Impl {
  std::shared_ptr<Runtime> runtime;
  std::shared_ptr<MoeRunner> runner;
  std::shared_ptr<const LayerWeights> weights;
};

}  // namespace moiety::moe
