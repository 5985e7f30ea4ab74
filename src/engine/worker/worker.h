#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "engine/messages.h"
#include "engine/worker/loader.h"
#include "engine/worker/output_sampler.h"
#include "model/model.h"

namespace moiety {

// One rank: its weights, its cache, its links to the others, and nothing else.
class Worker {
 public:
  // The callbacks by which a worker reaches its peers through the coordinator, and learns that it should stop
  // waiting for them.
  struct Contact {
    std::function<std::vector<std::string>(const std::vector<int>& members, const std::string& message)>
        all_gather;
    std::function<bool(int rank, std::chrono::milliseconds silence)> keeps_waiting;
    std::function<void(int sender)> on_corruption;
  };

  Worker(const ModelConfig& config, const ModelSource& source, Setup setup, Device& device, ThreadPool& pool,
         Contact contact);

  // Returns the job that loads these shards, and the role's other weights if they are not loaded yet.
  Loader::Job JobFor(Load load) const;
  void Add(Loader::Result loaded);

  // Replaces the links with those of a new epoch. All ranks that have a role do so together.
  void Connect(const Form& form);
  void Disconnect();
  void SetRoutes(Routes routes);

  // Runs one step. Returns a StepResult, or Broken if a peer was lost.
  Message Run(const StepPlan& plan);

  CacheRead Run(const ReadCache& read) { return {read.ticket, model().ReadBlocks(read.blocks)}; }
  CacheWritten Run(const WriteCache& write) {
    model().WriteBlocks(write.blocks, write.bytes);
    pool_.CountProgress();
    return {write.ticket};
  }

 private:
  CommunicatorOptions CommunicatorOptionsFor(const Form& form, FunctionRef<bool(const Role&)> is_member);
  std::vector<ChunkResult> Compute(const StepPlan& plan);
  Model& model();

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
  // Set if experts are loaded on demand.
  WeightSource* expert_source_ = nullptr;
  std::unique_ptr<ExpertCache> expert_cache_;

  Role role_;                        // This rank's role in the current epoch.
  std::vector<int> place_in_stage_;  // By rank: its index in the stage's communicator, or -1.
  Connections links_;
  OutputSampler sampler_;
};

}  // namespace moiety
