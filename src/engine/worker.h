#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/mapping.h"
#include "engine/messages.h"
#include "engine/sampler.h"
#include "model/model.h"

namespace moiety {

// One rank: its weights, its KV pages, and nothing else.
class Worker {
 public:
  // Meets the other ranks and loads its share, counting the bytes in `loaded`.
  Worker(const Setup& setup, const ep::Group& group, std::atomic<std::int64_t>& loaded);

  std::string_view kernels() const { return device_->kernels(); }

  StepResult Run(const StepPlan& plan);

 private:
  // Fills in the results of the plan's outputs from `first` on.
  void FinishOutputs(const StepPlan& plan, int first, int count, StepResult& result);

  ModelConfig config_;
  int logit_rows_;
  ThreadPool pool_;
  std::unique_ptr<Device> device_;
  Exchange exchange_;
  Model model_;

  std::vector<Sampler> samplers_;  // By thread.
  Mapping logits_;
  std::vector<int> chunk_of_output_;
};

}  // namespace moiety
