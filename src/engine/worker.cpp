#include "engine/worker.h"

#include <algorithm>

#include "ops/cpu/cpu_device.h"

namespace moiety {
namespace {

// Dead and frozen ranks are the coordinator's to notice. This only ends the wait for one that lives and
// never answers, so it must exceed the slowest layer.
constexpr std::chrono::minutes kExchangeTimeout{10};

ModelWeights LoadShare(const Setup& setup, const ModelConfig& config,
                       const WeightLoader::Destination& destination) {
  Checkpoint checkpoint(setup.layout.model, config.fp8_block);
  WeightLoader loader(checkpoint, setup.layout.quantization, destination);
  return {config, Placement::Even(config.experts_per_layer, Count(setup.layout.ranks)), setup.rank, loader};
}

}  // namespace

Worker::Worker(const Setup& setup, const ep::Group& group, std::atomic<std::int64_t>& loaded)
    : config_(ReadModelConfig(setup.layout.model)),
      logit_rows_(setup.layout.limits.max_sequences),
      pool_(setup.layout.ranks[setup.rank].threads),
      device_(std::make_unique<cpu::CpuDevice>(pool_, setup.layout.precision, cpu::ChooseIsa())),
      exchange_(*device_, group, setup.epoch, setup.layout.exchange, kExchangeTimeout),
      model_(config_,
             LoadShare(setup, config_,
                       {device_.get(), &pool_, setup.layout.ranks[setup.rank].weight_bytes, &loaded}),
             setup.layout.limits, StorageType(setup.layout.precision), *device_, exchange_),
      samplers_(pool_.threads()),
      logits_(Mapping::Private(SizeOf(DType::kF32) * logit_rows_ * config_.vocab_size)) {}

StepResult Worker::Run(const StepPlan& plan) {
  StepResult result{plan.id, std::vector<ChunkResult>(plan.chunks.size())};
  Status status = model_.Forward(plan.chunks);
  if (status.ok()) status = exchange_.Finish(result.experts_touched);
  if (!status.ok()) Fail<RankError>("its exchange with rank {} broke off", status.lost_rank);

  chunk_of_output_.clear();
  for (int chunk = 0; chunk < Count(plan.chunks); ++chunk) {
    chunk_of_output_.insert(chunk_of_output_.end(), plan.chunks[chunk].outputs, chunk);
  }
  for (int first = 0; first < Count(chunk_of_output_); first += logit_rows_) {
    FinishOutputs(plan, first, std::min(logit_rows_, Count(chunk_of_output_) - first), result);
  }
  return result;
}

void Worker::FinishOutputs(const StepPlan& plan, int first, int count, StepResult& result) {
  auto* logits = reinterpret_cast<float*>(logits_.data());
  const auto row = [&](std::int64_t i) {
    return std::span(logits + i * config_.vocab_size, config_.vocab_size);
  };
  model_.Logits(first, count, logits);
  pool_.ParallelFor(count, [&](int i, int thread) {
    const int chunk = chunk_of_output_[first + i];
    if (const auto& draw = plan.draws[chunk]) result.chunks[chunk] = samplers_[thread].Sample(row(i), *draw);
  });
  for (int i = 0; i < count; ++i) {
    const int chunk = chunk_of_output_[first + i];
    std::vector<float>& values = result.chunks[chunk].logits.values;
    if (!plan.draws[chunk]) values.insert(values.end(), row(i).begin(), row(i).end());
  }
}

}  // namespace moiety
