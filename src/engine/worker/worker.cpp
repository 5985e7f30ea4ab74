#include "engine/worker/worker.h"

#include <algorithm>
#include <utility>

#include "engine/worker/mtp_drafting.h"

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
      sampler_(config.vocab_size, setup_.layout.limits.max_logit_rows(), device, pool) {}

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
  if (loaded.expert_source != nullptr) {
    expert_source_ = loaded.expert_source;
    expert_cache_ =
        std::make_unique<ExpertCache>(ExpertSource{*expert_source_, config_.moe, setup_.layout.expert_slices},
                                      source_.expert_memory.value(), device_, pool_, timeline_);
  }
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
      AllReduce::Shape{layout.limits.max_tokens, config_.hidden, layout.limits.max_logit_rows(),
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
  links_.experts = std::make_unique<Experts>(device_, shards_, routes.layers, setup_.layout.expert_slices,
                                             expert_cache_.get());
}

Message Worker::Run(const StepPlan& plan) {
  StepResult result{plan.id};
  const Deadline start = Clock::now();
  const Clock::duration waited_before = timeline_.Total(Activity::kWaiting);
  const Clock::duration piped_before = timeline_.Total(Activity::kPipeline);
  {
    const auto timed = timeline_.Time(Activity::kStep);
    result.chunks = Compute(plan);
    const ExchangeReport report = links_.exchange->Finish();
    result.shards_touched = report.shards_touched;
    result.expert_rows = report.rows;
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
  if (expert_cache_) {
    result.loaded_shards = expert_cache_->TakeDigests();
    for (auto& [shard, digests] : result.loaded_shards) ShowNames(expert_source_->checkpoint, digests);
    result.reads = std::exchange(expert_source_->reads, {});
  }
  return result;
}

Model& Worker::model() {
  if (!model_) Fail("a rank without a KV cache was asked for its pages");
  return *model_;
}

std::vector<ChunkResult> Worker::Compute(const StepPlan& plan) {
  if (!role_.attends()) {
    ServeExperts(DecoderLayers(config_, setup_.layout.stages[role_.stage]), plan.micro_batches, links_);
    for (int pass = 0; pass < plan.mtp_passes; ++pass) ServeExperts({config_.decoder_layers(), 1}, 1, links_);
    return {};
  }
  model_->Forward(plan.chunks, plan.micro_batches, links_);
  std::vector<ChunkResult> results;
  if (!plan.sample_requests.empty()) {
    timeline_.Enter(0, config_.layers());
    const auto timed = timeline_.Time(Activity::kHead);
    results = sampler_.Sample(*model_, plan.sample_requests, *links_.tensor);
  }
  if (plan.mtp_passes > 0 && links_.status().ok()) DraftWithMtp(plan, *model_, sampler_, links_, results);
  return results;
}

}  // namespace moiety
