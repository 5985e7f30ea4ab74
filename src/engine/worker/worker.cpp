#include "engine/worker/worker.h"

#include <algorithm>
#include <utility>

#include "ops/accelerator.h"

namespace moiety {

Worker::Worker(const ModelConfig& config, const ModelSource& source, Setup setup, Device& device,
               ThreadPool& pool, Contact contact)
    : config_(config),
      source_(source),
      setup_(std::move(setup)),
      device_(device),
      pool_(pool),
      contact_(std::move(contact)),
      timeline_(setup_.traces),
      samplers_(pool.threads()),
      logits_(Mapping::Sparse(SizeOf(DType::kF32) * setup_.layout.limits.max_sequences * config.vocab_size)) {
}

Loader::Job Worker::JobFor(Load load) const {
  Loader::Job job{.shards = std::move(load.shards),
                  .slices = setup_.layout.expert_slices,
                  .threads = load.urgent ? pool_.threads() : 1,
                  .reopens = load.reopens};
  if (setup_.role.attends() && !model_) {
    job.share = {setup_.layout.stages[setup_.role.stage], {setup_.role.slice, setup_.layout.tensor_slices}};
  }
  return job;
}

void Worker::Add(Loader::Result loaded) {
  shards_.merge(loaded.shards);
  if (!loaded.weights) return;
  weight_memory_ = std::move(loaded.memory);
  model_ = std::make_unique<Model>(config_, std::move(*loaded.weights), setup_.layout.limits,
                                   setup_.layout.cache, source_.cache_type(), device_, timeline_);
}

CommunicatorOptions Worker::CommunicatorOptionsFor(const Form& form,
                                                   FunctionRef<bool(const Role&)> is_member) {
  const std::vector<int> members = RanksWhere(form.roles, is_member);
  const auto all_gather = [this, members](const std::string& message, std::span<const int>) {
    return contact_.all_gather(members, message);
  };
  // A peer may be waiting for this rank in another of its communicators, and must not take it for cut off.
  const auto keeps_waiting = [this](int rank, std::chrono::milliseconds silence) {
    links_.ForEachCommunicator([](Communicator& comm) { comm.SendKeepalive(); });
    return contact_.keeps_waiting(rank, silence);
  };
  const auto index = static_cast<int>(std::ranges::find(members, setup_.rank) - members.begin());
  return {{index, Count(members), all_gather, setup_.meeting_host},
          members,
          form.epoch,
          keeps_waiting,
          &timeline_,
          contact_.on_corruption};
}

void Worker::Connect(const Form& form) {
  Disconnect();
  const Layout& layout = setup_.layout;
  const int stages = Count(layout.stages);
  const int owned_rows = CeilDiv(layout.limits.max_tokens, layout.tensor_slices);
  role_ = form.roles.at(setup_.rank).value_or(Role());

  const CommunicatorOptions stage =
      CommunicatorOptionsFor(form, [&](const Role& other) { return other.stage == role_.stage; });
  place_in_stage_.assign(form.roles.size(), -1);
  for (int i = 0; i < Count(stage.members); ++i) place_in_stage_[stage.members[i]] = i;
  const int owners =
      Count(RanksWhere(form.roles, [](const Role& other) { return other.attends(); })) / stages;
  links_.exchange = std::make_unique<Exchange>(device_, stage, source_.ExchangeFor(config_, layout, owners));
  if (!role_.attends()) return;

  links_.tensor = std::make_unique<AllReduce>(
      device_,
      CommunicatorOptionsFor(
          form,
          [&](const Role& other) { return other.stage == role_.stage && other.replica == role_.replica; }),
      AllReduce::Shape{layout.limits.max_tokens, config_.hidden, layout.limits.max_sequences,
                       config_.vocab_size});
  const auto pipe_with = [&](int other_stage) -> std::unique_ptr<Pipe> {
    if (other_stage < 0 || other_stage == stages) return nullptr;
    const Role counterpart{other_stage, role_.replica, role_.slice};
    return std::make_unique<Pipe>(
        device_,
        CommunicatorOptionsFor(form,
                               [&](const Role& other) { return other == role_ || other == counterpart; }),
        owned_rows, config_.residual_cols());
  };
  links_.from_earlier_stage = pipe_with(role_.stage - 1);
  links_.to_later_stage = pipe_with(role_.stage + 1);
}

void Worker::Disconnect() { links_ = {}; }

void Worker::SetRoutes(Routes routes) {
  links_.experts.reset();
  for (const ExpertShard& shard : routes.unneeded) shards_.erase(shard);
  if (!links_.exchange) return;  // The epoch has been abandoned.
  for (LayerRoutes& layer : routes.layers) {
    for (std::int32_t& rank : layer.ranks) rank = place_in_stage_.at(rank);
  }
  links_.experts = std::make_unique<Experts>(device_, shards_, routes.layers, setup_.layout.expert_slices);
}

Message Worker::Run(const StepPlan& plan) {
  StepResult result{plan.id, std::vector<ChunkResult>(plan.sample_requests.size())};
  const Deadline start = Clock::now();
  const Clock::duration waited_before = timeline_.Total(Activity::kWaiting);
  const Clock::duration piped_before = timeline_.Total(Activity::kPipeline);
  {
    const auto timed = timeline_.Time(Activity::kStep);
    if (role_.attends()) {
      model_->Forward(plan.chunks, plan.micro_batches, links_);
    } else {
      ServeExperts(setup_.layout.stages[role_.stage], plan.micro_batches, links_);
    }
    const ExchangeReport report = links_.exchange->Finish();
    result.shards_touched = report.shards_touched;
    result.expert_rows = report.rows;
    if (!plan.sample_requests.empty()) SampleOutputs(plan, result);
  }
  if (const Status status = links_.status(); !status.ok()) return Broken{plan.id.epoch, status.lost_rank};

  const Clock::duration piped = timeline_.Total(Activity::kPipeline) - piped_before;
  const auto beyond_pipeline = [&](Clock::duration time) {
    return std::chrono::ceil<std::chrono::microseconds>(std::max(time - piped, Clock::duration(0))).count();
  };
  result.step_us = beyond_pipeline(Clock::now() - start);
  result.waiting_us = beyond_pipeline(timeline_.Total(Activity::kWaiting) - waited_before);
  if (plan.reports_load && role_.attends()) result.expert_load = model_->TakeExpertLoad();
  result.intervals = timeline_.TakeIntervals();
  return result;
}

void Worker::SampleOutputs(const StepPlan& plan, StepResult& result) {
  timeline_.Enter(0, config_.layers());
  const auto timed = timeline_.Time(Activity::kHead);
  places_.clear();
  std::vector<int> seen(plan.sample_requests.size());
  for (const int chunk : model_->output_chunks()) places_.push_back(seen[chunk]++);
  for (int chunk = 0; chunk < Count(plan.sample_requests); ++chunk) {
    if (const std::optional<SampleRequest>& request = plan.sample_requests[chunk])
      result.chunks[chunk].scores.resize(request->scored.size());
  }
  const int outputs = Count(places_);
  const int most = setup_.layout.limits.max_sequences;
  for (int first = 0; first < outputs && links_.status().ok(); first += most) {
    SampleOutputRange(plan, first, std::min(most, outputs - first), result);
  }
}

// Does nothing under tensor parallelism, where no GPU has a whole row of logits.
void Worker::SampleOnGpu(const StepPlan& plan, int first, Tensor logits) {
  gpu_tokens_.assign(logits.rows(), std::nullopt);
  Accelerator* gpu = device_.accelerator();
  if (gpu == nullptr || setup_.layout.tensor_slices > 1) return;
  std::vector<SamplerArgs> sample_requests(logits.rows());
  for (int i = 0; i < logits.rows(); ++i) {
    const std::optional<SampleRequest>& request = plan.sample_requests[model_->output_chunks()[first + i]];
    if (!request || places_[first + i] < Count(request->scored) || ChangesLogits(*request)) continue;
    sample_requests[i] = SamplerArgsOf(*request);
    gpu_tokens_[i] = kNoToken;
    if (!request->params.logprobs) collectors_[i] = -1;
  }
  std::vector<TokenId> tokens(sample_requests.size());
  gpu->SampleTokens(logits, sample_requests, tokens.data());
  for (int i = 0; i < logits.rows(); ++i) {
    if (gpu_tokens_[i]) gpu_tokens_[i] = tokens[i];
  }
}

void Worker::SampleOutputRange(const StepPlan& plan, int first, int count, StepResult& result) {
  const std::span chunks = std::span(model_->output_chunks()).subspan(first, count);
  collectors_.clear();
  for (const int chunk : chunks) collectors_.push_back(AnsweringSlice(chunk, setup_.layout.tensor_slices));
  auto* logits = reinterpret_cast<float*>(logits_.data());
  const auto row = [&](std::int64_t i) {
    return std::span(logits + i * config_.vocab_size, config_.vocab_size);
  };
  SampleOnGpu(plan, first, model_->Logits(first, count, *links_.tensor));
  links_.tensor->FinishGather(collectors_, logits);
  pool_.ParallelFor(count, [&](int i, int thread) {
    const std::optional<SampleRequest>& request = plan.sample_requests[chunks[i]];
    if (!request || (collectors_[i] != role_.slice && !gpu_tokens_[i])) return;
    ChunkResult& answer = result.chunks[chunks[i]];
    Sampler& sampler = samplers_[thread];
    if (const std::optional<TokenId> token = gpu_tokens_[i]) {
      if (*token == kNoToken) return;
      answer.token = token;
      if (request->params.logprobs)
        answer.logprobs = sampler.Score(row(i), *token, *request->params.logprobs);
    } else if (const int place = places_[first + i]; place < Count(request->scored)) {
      answer.scores[place] =
          sampler.Score(row(i), request->scored[place], request->params.prompt_logprobs.value_or(0));
    } else {
      ChunkResult sampled = sampler.Sample(row(i), *request);
      answer.token = sampled.token;
      answer.logprobs = std::move(sampled.logprobs);
    }
  });
  for (int i = 0; i < count; ++i) {
    if (plan.sample_requests[chunks[i]] || collectors_[i] != role_.slice) continue;
    std::vector<float>& values = result.chunks[chunks[i]].logits.values;
    values.insert(values.end(), row(i).begin(), row(i).end());
  }
}

}  // namespace moiety
