#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "moe/library/moe_runner.h"

namespace moiety::moe {

// The state that a model's MoE layers share: the device, its threads, and a MoeRunner for each layer shape.
class Runtime {
 public:
  explicit Runtime(const RuntimeOptions& chosen);

  // Loads this rank's share of a layer, and connects the ranks if no layer of its shape has yet.
  static std::shared_ptr<const Layer::Impl> Load(std::shared_ptr<Runtime> runtime, Checkpoint& checkpoint,
                                                 const MoeConfig& config, int layer,
                                                 const Quantization& quantization);

  // Orders the GPU's work on the caller's stream for as long as the result lives. Does nothing on a CPU.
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
  std::map<std::string, std::shared_ptr<MoeRunner>> runners_;  // By the terms that the ranks agreed on.
};

// A loaded layer: its weights, and the runtime and the runner that it keeps alive.
struct Layer::Impl {
  std::shared_ptr<Runtime> runtime;
  std::shared_ptr<MoeRunner> runner;
  std::shared_ptr<const LayerWeights> weights;
};

}  // namespace moiety::moe
