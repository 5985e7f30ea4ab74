#include "simulator.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/random.h"

namespace moiety::test {
namespace {

// Time counts in ticks.
constexpr Seconds kTick{0.05};
constexpr int kFaultsEnd = 250;
constexpr int kLastTick = 20'000;
constexpr int kNever = 1 << 30;

constexpr ModelLimits kLimits{.max_tokens = 24, .max_sequences = 5, .pages = 4};
constexpr int kMaxLength = kLimits.pages * kPageTokens;
constexpr int kVocabulary = 61;
constexpr TokenId kEnd = 0;

// A "model" whose next token depends on every earlier one, so that any wrong page shows.
std::uint64_t Extend(std::uint64_t context, TokenId token) { return Mix(context + token); }
TokenId NextToken(std::uint64_t context) { return static_cast<TokenId>(context % kVocabulary); }

TokenMask Only(TokenId token) {
  TokenMask mask(token / 8 + 1);
  mask.back() = 1 << token % 8;
  return mask;
}

std::vector<TokenId> Continuation(const std::vector<TokenId>& prompt, int max_tokens) {
  std::uint64_t context = 0;
  for (const TokenId token : prompt) context = Extend(context, token);
  std::vector<TokenId> tokens;
  do {
    context = Extend(context, tokens.emplace_back(NextToken(context)));
  } while (tokens.back() != kEnd && Count(tokens) < std::min(kMaxLength - Count(prompt), max_tokens));
  return tokens;
}

}  // namespace

void Simulation::Wire::Put(int due, Message message) { messages.emplace_back(due, std::move(message)); }

std::optional<Message> Simulation::Wire::Take(int now) {
  if (messages.empty() || now < std::max(messages.front().first, blocked_until)) return std::nullopt;
  Message message = std::move(messages.front().second);
  messages.pop_front();
  return message;
}

Simulation::Simulation(int seed, Bug bug)
    : random_(seed), bug_(bug), config_(MakeConfig()), coordinator_(std::make_unique<Coordinator>(config_)) {
  for (int rank = 0; rank < Count(config_.roles); ++rank) Join(rank);
}

CoordinatorConfig Simulation::MakeConfig() {
  const int stages = 1 + Below(3);
  const int slices = 1 + Below(2);
  const int expert_only = Below(3) == 0 ? stages : 0;
  const int most_ranks = Below(25) == 0 ? 64 : 9;
  replicas_ =
      std::max(stages * slices == 1 ? 2 : 1, (most_ranks - expert_only) / (stages * slices) - Below(8));

  Layout layout{.tensor_slices = slices, .expert_slices = 1 + Below(slices), .limits = kLimits};
  std::vector<Role> roles;
  for (int stage = 0; stage < stages; ++stage) {
    layout.stages.push_back({stage, 1});
    for (int i = 0; i < replicas_ * slices; ++i) roles.push_back({stage, i / slices, i % slices});
    if (expert_only > 0) roles.push_back({.stage = stage});
  }
  const int copies = 1 + Below(2);
  const std::vector<std::int64_t> shard_bytes(layout.expert_slices, 1);
  Placement placement(std::vector(stages, 3 + Below(10)), layout.expert_slices);
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<RankCapacity> capacities;
    capacities.reserve(roles.size());
    for (const Role& role : roles)
      capacities.push_back({role.stage == stage, Count(capacities) % 3, 1, /*room=*/100});
    LayerBalancer(placement, stage, capacities, shard_bytes).GiveSpares(copies, 0);
  }
  return {.steps = {layout, kMaxLength, {kEnd}, Overlap::kAuto, static_cast<PrefixCaching>(Below(3))},
          .experts = {layout.stages, std::vector(stages, shard_bytes), copies, /*spares=*/Below(3)},
          .roles = roles,
          .placement = placement,
          .heartbeat_timeout = 8 * kTick,
          .recovery_timeout = kLastTick * kTick,
          .load_interval = 7,
          .moves_experts = Below(2) == 0};
}

void Simulation::Require(bool holds, const std::string& promise) {
  if (!holds && violation_.empty()) violation_ = fmt::format("at tick {}: {}", now_, promise);
}

Simulation::Worker* Simulation::At(int rank) {
  const auto found = workers_.find(rank);
  return found == workers_.end() ? nullptr : &found->second;
}

std::string Simulation::Run(Tally& tally) {
  tally_ = tally;
  const auto is_over = [&] { return now_ > kFaultsEnd && missing_.empty() && coordinator_->settled(); };
  for (; violation_.empty() && !is_over(); ++now_) {
    Require(now_ < kLastTick, "all work ends once the faults stop");
    if (now_ < kFaultsEnd) {
      if (Below(6) == 0) AddRequest();
      if (const RequestId id = Below(400); missing_.erase(id) > 0) coordinator_->Cancel(id);
      // Faults come in bursts, so that many strike a recovery.
      if (Below(coordinator_->settled() ? 25 : 40) == 0)
        Inject(static_cast<Fault>(Below(static_cast<int>(Fault::kCount))));
    }
    for (auto& [rank, worker] : workers_) Work(rank, worker);
    Coordinate();
  }
  const EngineStats stats = coordinator_->stats();
  Require(stats.running_requests > 0 || stats.kv_cache_usage == 0, "no page is lost");
  tally = tally_;
  tally.failovers += stats.failovers;
  tally.replays += stats.replayed_requests;
  tally.preemptions += stats.preemptions;
  tally.cached_tokens += stats.cached_tokens;
  return violation_;
}

void Simulation::AddRequest() {
  std::vector<TokenId> prompt(1 + Below(Below(4) == 0 ? kMaxLength - 1 : 20));
  for (TokenId& token : prompt) token = Below(kVocabulary);
  if (!texts_.empty() && Below(2) == 0) {
    const std::vector<TokenId>& earlier = texts_[std::max(0, Count(texts_) - 1 - Below(4))];
    prompt.insert(prompt.begin(), earlier.begin(), earlier.end() - Below(Count(earlier)) / 2);
    prompt.resize(std::min(Count(prompt) - Below(2), kMaxLength - 1));
  }
  const int max_tokens = 1 + Below(20);
  const std::vector<TokenId>& answer = missing_[++last_request_] = Continuation(prompt, max_tokens);
  Sequence sequence{last_request_, prompt, Count(prompt), SamplingParams{.max_tokens = max_tokens}};
  if (Below(4) == 0) {
    sequence.allowed = Only(answer.front());
    masks_[last_request_] = kNever;
  }
  coordinator_->Add(std::move(sequence));
  prompt.insert(prompt.end(), answer.begin(), answer.end());
  texts_.push_back(std::move(prompt));
}

void Simulation::Inject(Fault fault) {
  const int rank = Below(Count(coordinator_->slots()));
  Worker* worker = At(rank);
  if (worker == nullptr) return;
  const int until = Below(2) == 0 ? kNever : now_ + Below(30);
  // A short delay is within the timeout, and must cost nobody their slot.
  worker->faulty |= fault < Fault::kExtraWorker && fault != Fault::kDelay;
  switch (fault) {
    case Fault::kCrash:
      worker->frozen_until = kNever;
      deaths_.emplace(rank, now_ + Below(3));
      break;
    case Fault::kFreeze:
      worker->frozen_until = std::max(worker->frozen_until, until);
      break;
    case Fault::kDelay:
      worker->out.blocked_until = std::max(worker->out.blocked_until, now_ + 1 + Below(10));
      break;
    case Fault::kDeaf:
      worker->in.blocked_until = std::max(worker->in.blocked_until, until);
      break;
    case Fault::kMute:
      worker->out.blocked_until = worker->beats.blocked_until = worker->echoes.blocked_until =
          std::max(worker->out.blocked_until, until);
      break;
    case Fault::kStuck:
      worker->stuck = true;
      break;
    case Fault::kCutLink:
      if (const int other = Below(Count(coordinator_->slots())); At(other) != nullptr) {
        worker->cut_off_from.insert(other);
        At(other)->faulty = true;
      }
      break;
    case Fault::kExtraWorker:
      Join(coordinator_->OpenSlot({.stage = worker->slot.stage}));
      break;
    default:
      Resize();
  }
}

void Simulation::Resize() {
  if (std::ranges::any_of(coordinator_->slots(), &Membership::RankSlot::is_leaving)) return;
  if (replicas_ > 1 && Below(2) == 0) {
    if (coordinator_->RetireReplicas(replicas_ - 1)) --replicas_;
    return;
  }
  for (const Role& role : config_.roles) {
    if (role.replica == 0)
      joins_[coordinator_->OpenSlot({role.stage, replicas_, role.slice})] = now_ + Below(20);
  }
  ++replicas_;
}

void Simulation::Join(int rank) {
  const Membership::RankSlot& slot = coordinator_->slots()[rank];
  if (slot.retired) return;
  workers_[rank] = {.slot = slot.role, .cache = std::vector<Slot>(kMaxLength)};
  coordinator_->Arrive(rank, {.eligible = true, .host = rank % 3, .room = Below(4) == 0 ? 24 : 100});
}

void Simulation::Coordinate() {
  const bool recovering = !coordinator_->settled();
  const std::int64_t failovers = coordinator_->stats().failovers;
  for (auto& [rank, worker] : workers_) {
    for (Wire* wire : {&worker.beats, &worker.out, &worker.echoes}) {
      while (std::optional<Message> message = wire->Take(now_)) {
        auto* result = std::get_if<StepResult>(&*message);
        if (result != nullptr && result->id.epoch != epoch_) {
          ++tally_.stale_results;
          if (bug_ == Bug::kNoEpochCheckOnResults) result->id = {epoch_, latest_step_};
        }
        auto* broken = std::get_if<Broken>(&*message);
        if (broken != nullptr && bug_ == Bug::kNoEpochCheckOnReports) broken->epoch = epoch_;
        if (coordinator_->slots()[rank].state != Membership::State::kVacant)
          coordinator_->Receive(rank, std::move(*message));
      }
    }
  }
  for (const auto& [rank, time] : std::map(deaths_)) {
    if (time <= now_) coordinator_->Lose(rank, "crashed");
  }
  for (auto& [id, due] : masks_) {
    if (due > now_ || !missing_.contains(id)) continue;
    coordinator_->Allow(id, Only(missing_[id].front()));
    due = kNever;
  }
  coordinator_->Tick(kTick);
  tally_.failovers_in_recovery += recovering ? coordinator_->stats().failovers - failovers : 0;

  for (Coordinator::Command& command : coordinator_->TakeCommands()) {
    if (const auto* dismissal = std::get_if<Dismissal>(&command.message)) {
      Require(!dismissal->is_error || workers_.at(command.rank).faulty,
              "no healthy rank is evicted, but one " + dismissal->reason);
      workers_.erase(command.rank);
      deaths_.erase(command.rank);
      for (auto& entry : workers_) entry.second.cut_off_from.erase(command.rank);
      joins_[command.rank] = now_ + 1 + Below(Below(4) == 0 ? 100 : 10);
      continue;
    }
    if (const auto* form = std::get_if<Form>(&command.message)) epoch_ = form->epoch;
    if (const auto* plan = std::get_if<StepPlan>(&command.message)) latest_step_ = plan->id.number;
    if (Worker* worker = At(command.rank)) worker->in.Put(now_ + Below(2), std::move(command.message));
  }
  for (const Output& output : coordinator_->TakeOutputs()) Check(output);
  std::erase_if(joins_, [&](const auto& entry) {
    if (entry.second <= now_) Join(entry.first);
    return entry.second <= now_;
  });
}

void Simulation::Check(const Output& output) {
  std::vector<TokenId>& missing = missing_[output.id];
  const bool right = !missing.empty() && output.token_ids == std::vector{missing.front()};
  Require(right && output.finished() == (missing.size() == 1),
          "each token is delivered exactly once " + output.error);
  if (right) missing.erase(missing.begin());
  if (output.finished()) missing_.erase(output.id);
  if (masks_.contains(output.id)) masks_[output.id] = now_ + Below(4);
  ++tally_.tokens;
}

void Simulation::Work(int rank, Worker& worker) {
  if (now_ < worker.frozen_until) return;
  if (worker.loading) worker.beat.loaded_bytes += worker.stuck ? 0 : 1;
  worker.beats.Put(now_, worker.beat);
  if (worker.stuck) return;

  while (std::optional<Message> message = worker.in.Take(now_)) {
    if (const auto* abandon = std::get_if<Abandon>(&*message)) worker.abandoned = abandon->epoch;
    worker.queue.push_back(std::move(*message));
  }
  if (worker.loading && worker.loading->first <= now_) {
    for (const ExpertShard& shard : worker.loading->second.shards)
      Require(worker.shards.insert(shard).second, "nothing is loaded twice");
    worker.loading.reset();
    worker.has_weights = true;
    if (bug_ != Bug::kEarlyLoadedAck) worker.out.Put(now_, Loaded{});
  }
  while (!worker.queue.empty() && Obey(rank, worker, worker.queue.front())) worker.queue.pop_front();
}

bool Simulation::Obey(int rank, Worker& worker, const Message& message) {
  if (const auto* plan = std::get_if<StepPlan>(&message)) {
    Require(plan->id.epoch == worker.form.epoch, "a step is of the rank's epoch");
    if (plan->id.epoch > worker.abandoned) return Compute(rank, worker, *plan);
    if (worker.started_step == plan->id.number)
      worker.out.Put(now_, Broken{plan->id.epoch, worker.beat.awaited_rank});
    return true;
  }
  if (const auto* load = std::get_if<Load>(&message)) {
    Require(!worker.loading, "a rank has one load at a time");
    worker.loading = {now_ + Below(Below(8) == 0 ? 60 : 6), *load};
    if (bug_ == Bug::kEarlyLoadedAck) worker.out.Put(now_, Loaded{});
  } else if (const auto* form = std::get_if<Form>(&message)) {
    Require(worker.has_weights && form->epoch > worker.form.epoch,
            "an epoch is new, and its ranks have loaded");
    worker.form = *form;
    worker.beat.epoch = form->epoch;
    worker.routes.clear();
    worker.out.Put(now_ + Below(3), Formed{form->epoch});
  } else if (const auto* routes = std::get_if<Routes>(&message)) {
    worker.routes = routes->layers;
    for (const ExpertShard& shard : routes->unneeded)
      tally_.freed_shards += static_cast<int>(worker.shards.erase(shard));
  }
  return true;
}

// A rank can finish a step only when the others of its stage, and those before it, have begun it.
bool Simulation::Compute(int rank, Worker& worker, const StepPlan& plan) {
  const Role role = worker.form.roles[rank].value_or(Role());
  if (std::exchange(worker.started_step, plan.id.number) != plan.id.number) {
    worker.beat.silence_ms = 0;
    ++worker.beat.tasks;
    CheckRoutes(rank, worker);
  }
  for (int other = 0; other < Count(worker.form.roles); ++other) {
    const std::optional<Role>& theirs = worker.form.roles[other];
    if (other == rank || !theirs || theirs->stage > role.stage) continue;
    const Worker* peer = At(other);
    const bool cut = worker.cut_off_from.contains(other);
    if (peer != nullptr && peer->started_step >= plan.id.number && !cut) continue;
    const bool hears_pulses =
        peer != nullptr && !cut && !peer->stuck && peer->frozen_until <= now_ && !peer->queue.empty();
    const bool goes_on = std::exchange(worker.beat.awaited_rank, other) == other && !hears_pulses;
    worker.beat.silence_ms = goes_on ? worker.beat.silence_ms + static_cast<int>(1000 * kTick.count()) : 0;
    ++worker.beat.waits;
    return false;
  }

  StepResult result{plan.id, std::vector<ChunkResult>(plan.sample_requests.size())};
  int tokens = 0;
  for (int i = 0; i < Count(plan.chunks); ++i) {
    const Chunk& chunk = plan.chunks[i];
    const auto slot = [&](int position) -> Slot& {
      return worker.cache.at(chunk.pages.at(position / kPageTokens) * kPageTokens + position % kPageTokens);
    };
    std::uint64_t context = 0;
    for (int position = 0; position < chunk.first_position + Count(chunk.tokens); ++position) {
      const bool own_form =
          config_.steps.prefix_caching == PrefixCaching::kPrompts && position < chunk.prompt_len;
      if (position >= chunk.first_position)
        slot(position) = {chunk.tokens[position - chunk.first_position], context, own_form};
      Require(slot(position).context == context && slot(position).prompt_form == own_form,
              "a position is read as the request itself would have computed it");
      context = Extend(context, slot(position).token);
    }
    // Only the last stage draws, so the others show a wrong cache in another way.
    Require(contexts_.try_emplace({plan.id.number, role.replica, i}, context).first->second == context,
            "a replica's ranks have the same cache");
    const bool answers =
        !plan.sample_requests.empty() && AnsweringSlice(i, config_.steps.layout.tensor_slices) == role.slice;
    if (const std::optional<SampleRequest> request = answers ? plan.sample_requests[i] : std::nullopt) {
      result.chunks[i].token = NextToken(context);
      Require(!request->allowed || request->allowed == Only(NextToken(context)), "a draw has its own mask");
    }
    tokens += Count(chunk.tokens);
  }
  Require(tokens <= kLimits.max_tokens && Count(plan.chunks) <= kLimits.max_sequences,
          "a step is within the limits");
  for (int expert = 0; plan.reports_load && expert < config_.placement.experts(role.stage); ++expert) {
    result.expert_load.push_back(100 / (1 + (expert + now_ / 50) % 5));
  }
  ++worker.beat.tasks;
  if (Below(8) == 0) worker.echoes.Put(now_ + Below(40), result);
  worker.out.Put(now_ + Below(2), std::move(result));
  return true;
}

// Together, the ranks check that every row goes to a member that has the shard, and that they agree on which.
void Simulation::CheckRoutes(int rank, const Worker& worker) {
  const int layer = worker.slot.stage;
  if (worker.routes.empty()) return Require(false, "a step has routes");
  const LayerRoutes& routes = worker.routes[layer];
  const int slices = config_.placement.slices();
  Require(routes_.try_emplace({worker.started_step, layer}, routes).first->second == routes,
          "ranks agree on the routes");
  Require(Count(routes.ranks) == config_.placement.experts(layer) * slices * routes.ways,
          "no expert is left out");
  for (int i = 0; i < Count(routes.ranks); ++i) {
    const std::optional<Role>& role = worker.form.roles.at(routes.ranks[i]);
    const ExpertShard shard{layer, i / routes.ways / slices, i / routes.ways % slices};
    Require(role && role->stage == layer && (routes.ranks[i] != rank || worker.shards.contains(shard)),
            "rows go to a member that has the expert");
  }
}

}  // namespace moiety::test
