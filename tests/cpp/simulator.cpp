// The simulation's main loop: requests, injected faults, and the driver's part.

#include "simulator.h"

#include <fmt/format.h>

#include <algorithm>

namespace moiety::test {
namespace {

constexpr int kFaultsEnd = 250;
constexpr int kLastTick = 20'000;
constexpr int kNever = 1 << 30;
constexpr int kStartTimeout = 20;
constexpr int kVacancyTimeout = 40;
constexpr TokenId kEnd = 0;

using Kind = WorkerInfo::Kind;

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
  for (int rank = 0; rank < Count(config_.roles); ++rank)
    Arrive(rank, Start(rank, rank < config_.local_ranks ? Kind::kLocal : Kind::kRemote));
}

// Any mix of groups, in a pool that is little more than the longest sequence needs.
CacheLayout Simulation::MakeCacheLayout() {
  CacheLayout cache{.groups = {}};
  const int kinds = Below(3) == 0 ? 1 : 1 + Below(7);
  const auto add = [&](CacheGroup group, int items) {
    cache.groups.push_back(group);
    cache.blocks += group.blocks * items;
  };
  if ((kinds & 1) != 0) add({}, kMaxLength / kPageTokens);
  for (int i = 0; (kinds & 2) != 0 && i <= Below(2); ++i) {
    const CacheGroup window{CacheKind::kWindow, 2 + Below(30), 1 + Below(2)};
    add(window, window.WindowPages(kLimits.max_tokens));
  }
  if ((kinds & 4) != 0) add({CacheKind::kState, 0, 1 + Below(3)}, 2);
  cache.draft_blocks = cache.has_state() ? 1 + Below(2) : 0;
  cache.blocks += kinds == 1 || Below(4) == 0 ? 0 : Below(3 * cache.blocks);
  return cache;
}

CoordinatorConfig Simulation::MakeConfig() {
  const int stages = 1 + Below(3);
  const int slices = 1 + Below(2);
  const int expert_only = Below(3) == 0 ? stages : 0;
  const int most_ranks = Below(25) == 0 ? 64 : 9;
  replicas_ =
      std::max(stages * slices == 1 ? 2 : 1, (most_ranks - expert_only) / (stages * slices) - Below(8));

  Layout layout{.tensor_slices = slices,
                .expert_slices = 1 + Below(slices),
                .limits = kLimits,
                .cache = MakeCacheLayout()};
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
    LayerBalancer(placement, stage, capacities, shard_bytes).AddCopies(copies, 0);
  }
  const auto prefix_caching = static_cast<PrefixCaching>(Below(3));
  KvTransferConfig transfers{prefix_caching != PrefixCaching::kNothing && Below(3) > 0 ? &store_ : nullptr};
  for (const Role& role : layout.ReplicaRoles(0)) transfers.block_bytes.push_back(BlockBytes(role));
  return {.steps = {layout,
                    kMaxLength,
                    {kEnd},
                    Overlap::kAuto,
                    prefix_caching,
                    /*lookback=*/0,
                    static_cast<DraftMethod>(Below(3)),
                    /*adapts_drafts=*/Below(2) == 0,
                    transfers,
                    {/*target=*/Below(2) * Seconds(1e-6), /*least_tokens=*/1 + Below(4)}},
          .experts = {layout.stages, std::vector(stages, shard_bytes), copies, /*redundant=*/Below(3)},
          .supervisor = {.restart_workers = Below(8) > 0,
                         .start_timeout = kStartTimeout * kTick,
                         .vacancy_timeout = kVacancyTimeout * kTick,
                         .extra_role =
                             [=](std::span<const Role> all) { return Role{.stage = Count(all) % stages}; }},
          .roles = roles,
          .local_ranks = Below(2) == 0 ? Count(roles) : Below(Count(roles)),
          .placement = placement,
          .heartbeat_timeout = 8 * kTick,
          .recovery_timeout = kLastTick * kTick,
          .resize_timeout = kLastTick * kTick,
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
  const auto is_over = [&] {
    return now_ > kFaultsEnd && missing_.empty() && !resizing_ && coordinator_->settled();
  };
  for (; violation_.empty() && !is_over(); ++now_) {
    Require(now_ < kLastTick, "all work ends once the faults stop");
    if (now_ < kFaultsEnd) {
      if (Below(6) == 0) AddRequest();
      if (const RequestId id = Below(400); missing_.erase(id) > 0) coordinator_->Cancel(id);
      // Faults come in bursts, so that many strike a recovery.
      if (coordinator_->started() && Below(coordinator_->settled() ? 25 : 40) == 0)
        Inject(static_cast<Fault>(Below(static_cast<int>(Fault::kResize) + 1)));
      if (coordinator_->started() && Below(150) == 0)
        Inject(Below(2) == 0 ? Fault::kCorruption : Fault::kBadCheckpoint);
    }
    for (auto& [rank, worker] : workers_) Work(rank, worker);
    Coordinate();
    BringRemoteWorkers();
  }
  const EngineStats stats = coordinator_->stats();
  Require(stats.running_requests > 0 || stats.kv_cache_usage == 0, "no block is lost");
  tally = tally_;
  tally.failovers += stats.failovers;
  tally.checksum_errors += stats.checksum_errors;
  tally.replays += stats.replayed_requests;
  tally.accepted_tokens += stats.accepted_tokens;
  tally.rejected_tokens += stats.draft_tokens - stats.accepted_tokens;
  tally.preemptions += stats.preemptions;
  tally.cached_tokens += stats.cached_tokens;
  tally.resumed_from_snapshots +=
      config_.steps.layout.cache.has_state() ? stats.cached_tokens / kPageTokens : 0;
  tally.restored_tokens += stats.restored_tokens;
  tally.restored_with_snapshots +=
      config_.steps.layout.cache.has_state() ? stats.restored_tokens / kPageTokens : 0;
  tally.lost_items += store_.lost;
  tally.dropped_slots += std::ranges::count_if(
      coordinator_->slots(), [](const RankSlot& slot) { return slot.retired && !slot.role.attends(); });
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
  sequence.submission = last_request_ / 4;
  sequence.scope.resets = Below(8) == 0 ? 1 : 0;
  if (Below(4) == 0) {
    sequence.masks = {{Only(answer.front())}};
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
      if (Below(4) > 0) Resize();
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
    case Fault::kCorruption:
      // One at a time, since several in a row rightly cost a rank.
      if (std::ranges::all_of(workers_, [](const auto& each) { return !each.second.meets_corruption; }) &&
          std::exchange(steps_at_corruption_, coordinator_->stats().steps) + 1 < coordinator_->stats().steps)
        worker->meets_corruption = true;
      break;
    case Fault::kBadCheckpoint:
      for (auto& [other, each] : workers_) {
        if (other != rank && Below(2) == 0) continue;
        each.bad_files_until = now_ + Below(300);
        each.faulty |= !each.has_weights;
      }
      break;
    case Fault::kExtraWorker:
      joins_.emplace(now_, Below(2) == 0 ? Kind::kRemote : Kind::kExpertOnly);
      break;
    default:
      Resize();
  }
}

void Simulation::Resize() {
  if (std::exchange(resizing_, true)) return;
  const bool shrinks = replicas_ > 1 && Below(deaths_.empty() ? 2 : 4) > 0;
  replicas_ = shrinks ? 1 + Below(replicas_ - 1) : replicas_ + 1;
  const bool recovers = !deaths_.empty() || std::ranges::any_of(coordinator_->slots(), &RankSlot::is_missing);
  tally_.shrinks_in_recovery += shrinks && recovers ? 1 : 0;
  coordinator_->Resize(replicas_);
}

// Any one rank has room for all experts of its stage, so no resize has a reason to fail.
void Simulation::CheckResize(const std::exception_ptr& error) {
  int replicas = 0;
  for (const RankSlot& slot : coordinator_->slots()) {
    if (slot.has_arrived() && slot.role.attends() && slot.role.stage == 0 && slot.role.slice == 0) ++replicas;
  }
  Require(std::exchange(resizing_, false) && !error && replicas == replicas_,
          "a resize gives the replicas asked for");
  ++tally_.resizes;
}

Simulation::Worker& Simulation::Start(int rank, Kind kind) {
  const RankSlot& slot = coordinator_->slots()[rank];
  Require(!workers_.contains(rank), "a worker gets a vacant slot");
  Require(kind != Kind::kLocal || slot.local, "only local ranks are started");
  Require(kind != Kind::kExpertOnly || !slot.role.attends(), "an expert-only worker runs no attention");
  return workers_[rank] = {.role = slot.role,
                           .kind = kind,
                           .cache = std::vector<KvEntry>(config_.steps.layout.cache.blocks * kPageTokens)};
}

void Simulation::StartSlowly(int rank, Kind kind) {
  Worker& worker = Start(rank, kind);
  worker.arrives_at = now_ + 1 + Below(6);
  if (kind != Kind::kLocal) return;
  Require(!left_at_.contains(rank) || now_ > left_at_[rank], "a restart is not immediate");
  tally_.restarts += left_at_.contains(rank) ? 1 : 0;
  if (now_ < kFaultsEnd && Below(8) == 0) {
    // The worker freezes before its first heartbeat, so that only the start timeout can find it.
    worker.faulty = true;
    worker.frozen_until = kNever;
    ++tally_.frozen_starts;
  }
}

void Simulation::Arrive(int rank, Worker& worker) {
  worker.arrives_at.reset();
  coordinator_->Arrive(rank,
                       {worker.kind, {.eligible = true, .host = rank % 3, .room = Below(4) == 0 ? 24 : 100}});
}

// Plays the operator, who starts a remote worker only where the engine cannot help itself by a restart, a
// spare or dropping a slot.
void Simulation::BringRemoteWorkers() {
  int wanted = -Count(joins_);
  bool needs_newcomer = false;
  for (int rank = 0; rank < Count(coordinator_->slots()); ++rank) {
    const RankSlot& slot = coordinator_->slots()[rank];
    const Worker* worker = At(rank);
    if (worker != nullptr && worker->kind == Kind::kRemote && !slot.role.attends()) --wanted;
    if (worker != nullptr || slot.retired || slot.restart_in) continue;
    wanted += slot.role.attends() ? 1 : 0;
    needs_newcomer |= slot.role.attends() ? slot.has_called_spare : rank < Count(config_.roles);
  }
  if (wanted > 0 || (needs_newcomer && joins_.empty()))
    joins_.emplace(now_ + 1 + Below(Below(4) == 0 ? 100 : 10), Kind::kRemote);
  for (; !joins_.empty() && joins_.begin()->first <= now_; joins_.erase(joins_.begin()))
    StartSlowly(coordinator_->Join(joins_.begin()->second), joins_.begin()->second);
}

void Simulation::Execute(Coordinator::Command command) {
  const int rank = command.rank;
  if (std::holds_alternative<Coordinator::ReportFault>(command.action)) return;
  auto* message = std::get_if<Message>(&command.action);
  if (message == nullptr) return StartSlowly(rank, Kind::kLocal);
  Worker& worker = workers_.at(rank);
  if (const auto* form = std::get_if<Form>(message)) epoch_ = form->epoch;
  if (const auto* plan = std::get_if<StepPlan>(message)) latest_step_ = plan->id.number;

  if (const auto* dismissal = std::get_if<Dismissal>(message)) {
    Require(!dismissal->is_error || worker.faulty,
            "no healthy rank is evicted, but one " + dismissal->reason);
    if (dismissal->is_error) left_at_[rank] = now_;
  } else if (std::holds_alternative<Rejoin>(*message)) {
    Require(worker.kind == Kind::kRemote && !worker.role.attends(), "only a spare is called to another rank");
    if (!worker.faulty) joins_.emplace(now_ + 1 + Below(4), Kind::kRemote);
    ++tally_.spares_called;
  } else {
    return worker.in.Put(now_ + Below(2), std::move(*message));
  }
  workers_.erase(rank);
  deaths_.erase(rank);
  for (auto& entry : workers_) entry.second.cut_off_from.erase(rank);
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
        coordinator_->Receive(rank, std::move(*message));
      }
    }
  }
  for (const auto& [rank, time] : std::map(deaths_)) {
    if (time <= now_) coordinator_->Lose(rank, "crashed");
  }
  for (auto& [id, due] : masks_) {
    if (due > now_ || !missing_.contains(id)) continue;
    Allow(id);
    due = kNever;
  }
  coordinator_->Tick(kTick);
  tally_.failovers_in_recovery += recovering ? coordinator_->stats().failovers - failovers : 0;

  if (const auto result = coordinator_->TakeResizeResult()) CheckResize(*result);

  for (Coordinator::Command& command : coordinator_->TakeCommands()) Execute(std::move(command));
  for (const auto& [rank, worker] : workers_)
    Require(!worker.arrives_at || !coordinator_->slots()[rank].retired, "no worker starts in a retired slot");
  for (const Output& output : coordinator_->TakeOutputs()) Check(output);
}

void Simulation::Allow(RequestId id) {
  const std::vector<TokenId>& missing = missing_[id];
  Allowance allowance{{Only(missing.front())}};
  for (int i = 0, length = Below(kLimits.max_draft + 1); i < length; ++i) {
    const bool is_known = i + 1 < Count(missing);
    allowance.draft.push_back(i < Count(missing) && Below(5) > 0 ? missing[i] : Below(kVocabulary));
    // A draft may run past the request's end, and is then cut by the coordinator alone.
    allowance.masks.push_back(is_known ? Only(missing[i + 1]) : TokenMask());
  }
  coordinator_->Allow(id, std::move(allowance));
}

void Simulation::Check(const Output& output) {
  std::vector<TokenId>& missing = missing_[output.id];
  const auto [rest, wrong] = std::ranges::mismatch(missing, output.token_ids);
  Require(!output.token_ids.empty() && wrong == output.token_ids.end() &&
              output.finished() == (rest == missing.end()),
          "each token is delivered exactly once " + output.error);
  missing.erase(missing.begin(), rest);
  if (output.finished()) missing_.erase(output.id);
  if (masks_.contains(output.id)) masks_[output.id] = now_ + Below(4);
  tally_.tokens += Count(output.token_ids);
}

}  // namespace moiety::test
