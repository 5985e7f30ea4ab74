#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/mapping.h"
#include "engine/messages.h"
#include "engine/worker/loader.h"
#include "engine/worker/sampler.h"
#include "model/model.h"

namespace moiety {

// One rank: its weights, its KV pages, its links to the others, and nothing else.
class Worker {
 public:
  // How it reaches the others through the coordinator, and learns that it should stop waiting for them.
  struct Contact {
    std::function<std::vector<std::string>(const std::vector<int>& members, const std::string& message)>
        all_gather;
    std::function<bool(int rank, std::chrono::milliseconds silence)> keeps_waiting;
  };

  Worker(const ModelConfig& config, const ModelSource& source, Setup setup, Device& device, ThreadPool& pool,
         Contact contact);

  // What is still to be loaded for its role, with these shards.
  Loader::Job JobFor(Load load) const;
  void Add(Loader::Result loaded);

  // Replaces the links. All ranks that have a role do so together.
  void Connect(const Form& form);
  void Disconnect();
  void SetRoutes(Routes routes);

  // Returns a StepResult, or Broken.
  Message Run(const StepPlan& plan);

 private:
  CommunicatorOptions CommunicatorOptionsFor(const Form& form, FunctionRef<bool(const Role&)> is_member);
  void Answer(const StepPlan& plan, StepResult& result);
  // Fills in the results of the outputs from `first` on.
  void AnswerSome(const StepPlan& plan, int first, int count, StepResult& result);
  // Draws the tokens that a GPU can, and calls off the collection of the logits that the host has no use for.
  void SampleOnGpu(const StepPlan& plan, int first, Tensor logits);

  const ModelConfig& config_;
  const ModelSource& source_;
  Setup setup_;
  Device& device_;
  ThreadPool& pool_;
  Contact contact_;
  Timeline timeline_;

  DeviceMemory weight_memory_;
  std::unique_ptr<Model> model_;
  LoadedShards shards_;

  Role role_;                        // In this epoch.
  std::vector<int> place_in_stage_;  // By rank.
  Connections links_;

  std::vector<Sampler> samplers_;  // By thread.
  Mapping logits_;
  std::vector<int> collectors_;
  std::vector<std::optional<TokenId>> gpu_tokens_;  // kNoToken if the logits were not finite.
  std::vector<int> places_;                         // Of each output, among those of its chunk.
};

}  // namespace moiety
