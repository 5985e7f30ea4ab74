// What a simulated worker does with the coordinator's messages, and what it checks in them.

#include <algorithm>
#include <cstring>

#include "simulator.h"

namespace moiety::test {

void Simulation::Work(int rank, Worker& worker) {
  if (now_ < worker.frozen_until) return;
  if (worker.loading) worker.beat.loaded_bytes += worker.stuck ? 0 : 1;
  worker.beats.Put(now_, worker.beat);
  if (worker.arrives_at && *worker.arrives_at <= now_) Arrive(rank, worker);
  if (worker.stuck) return;

  while (std::optional<Message> message = worker.in.Take(now_)) {
    if (const auto* abandon = std::get_if<Abandon>(&*message)) worker.abandoned = abandon->epoch;
    worker.queue.push_back(std::move(*message));
  }
  if (worker.loading && worker.loading->first <= now_) {
    FinishLoad(worker, worker.loading->second);
    worker.loading.reset();
  }
  while (!worker.queue.empty() && Handle(rank, worker, worker.queue.front())) worker.queue.pop_front();
}

void Simulation::FinishLoad(Worker& worker, const Load& load) {
  if (bug_ == Bug::kEarlyLoadedAck) return worker.shards.insert(load.shards.begin(), load.shards.end());
  worker.pending_load_is_bad = now_ < worker.bad_files_until;
  if (worker.pending_load_is_bad && worker.has_weights && Below(2) == 0) {
    ++tally_.failed_loads;
    return worker.out.Put(now_, LoadFailed{"the file is missing"});
  }
  const WeightDigests digests = {{"tensor", worker.pending_load_is_bad ? 2U : 1U}};
  worker.pending_load = {.role = worker.role.attends() && !worker.has_weights ? digests : WeightDigests()};
  for (const ExpertShard& shard : load.shards) worker.pending_load.shards.emplace_back(shard, digests);
  worker.pending_load_is_bad &= !worker.pending_load.role.empty() || !load.shards.empty();
  worker.out.Put(now_, bug_ == Bug::kNoDigests ? Loaded() : worker.pending_load);
}

bool Simulation::Handle(int rank, Worker& worker, const Message& message) {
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
  } else if (const auto* verdict = std::get_if<LoadVerdict>(&message)) {
    Require(verdict->accepted != worker.pending_load_is_bad,
            "a load is accepted exactly if its weights are right");
    tally_.refused_loads += verdict->accepted ? 0 : 1;
    for (const auto& [shard, digests] : std::exchange(worker.pending_load, {}).shards)
      Require(!verdict->accepted || worker.shards.insert(shard).second, "nothing is loaded twice");
    worker.has_weights |= verdict->accepted;
  } else if (const auto* form = std::get_if<Form>(&message)) {
    Require(worker.has_weights && form->epoch > worker.form.epoch,
            "an epoch is new, and its ranks have loaded");
    worker.form = *form;
    worker.beat.epoch = form->epoch;
    worker.routes.clear();
    worker.out.Put(now_ + Below(3), Formed{form->epoch});
  } else if (const auto* read = std::get_if<ReadCache>(&message)) {
    ReadBlocks(worker, *read);
  } else if (const auto* write = std::get_if<WriteCache>(&message)) {
    WriteBlocks(worker, *write);
  } else if (const auto* routes = std::get_if<Routes>(&message)) {
    worker.routes = routes->layers;
    for (const ExpertShard& shard : routes->unneeded)
      tally_.freed_shards += static_cast<int>(worker.shards.erase(shard));
  }
  return true;
}

void Simulation::ReadBlocks(Worker& worker, const ReadCache& read) {
  std::string bytes(read.blocks.size() * BlockBytes(worker.role), '\0');
  for (int i = 0; i < Count(read.blocks); ++i) {
    std::memcpy(&bytes[i * BlockBytes(worker.role)], &worker.cache.at(read.blocks[i] * kPageTokens),
                sizeof(KvEntry) * kPageTokens);
  }
  worker.out.Put(now_, CacheRead{read.ticket, std::move(bytes)});
}

void Simulation::WriteBlocks(Worker& worker, const WriteCache& write) {
  if (std::ssize(write.bytes) != Count(write.blocks) * BlockBytes(worker.role))
    return Require(false, "a rank gets its own part of a page");
  for (int i = 0; i < Count(write.blocks) && bug_ != Bug::kRestoreIsSkipped; ++i) {
    std::memcpy(&worker.cache.at(write.blocks[i] * kPageTokens), &write.bytes[i * BlockBytes(worker.role)],
                sizeof(KvEntry) * kPageTokens);
  }
  worker.out.Put(now_, CacheWritten{write.ticket});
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
    if (std::exchange(worker.meets_corruption, false))
      worker.out.Put(now_, Corrupted{worker.reported = plan.id.epoch, other});
    if (worker.reported == plan.id.epoch) {
      worker.beat.awaited_rank = -1;
      ++worker.beat.waits;
      return false;
    }
    const Worker* peer = At(other);
    const bool cut = worker.cut_off_from.contains(other);
    if (peer != nullptr && peer->started_step >= plan.id.number && !cut) continue;
    const bool hears_keepalives =
        peer != nullptr && !cut && !peer->stuck && peer->frozen_until <= now_ && !peer->queue.empty();
    const bool goes_on = std::exchange(worker.beat.awaited_rank, other) == other && !hears_keepalives;
    worker.beat.silence_ms = goes_on ? worker.beat.silence_ms + static_cast<int>(1000 * kTick.count()) : 0;
    ++worker.beat.waits;
    return false;
  }

  StepResult result{plan.id, std::vector<ChunkResult>(plan.sample_requests.size())};
  int tokens = 0;
  for (int i = 0; i < Count(plan.chunks); ++i) {
    const Chunk& chunk = plan.chunks[i];
    const std::vector<std::uint64_t> contexts = ComputeChunk(worker, chunk);
    // Only the last stage samples, so a wrong cache in another stage is found by comparing contexts.
    Require(contexts_.try_emplace({plan.id.number, role.replica, i}, contexts.back()).first->second ==
                contexts.back(),
            "a replica's ranks have the same cache");
    if (const std::optional<SampleRequest> request =
            plan.sample_requests.empty() ? std::nullopt : plan.sample_requests[i]) {
      Require(request->mtp_drafts <= plan.mtp_passes, "the ranks make all of the head's passes");
      LookAhead(worker, chunk, request->mtp_drafts);
      result.chunks[i] = Sample(*request, std::span(contexts).last(chunk.outputs));
      if (AnsweringSlice(i, config_.steps.layout.tensor_slices) != role.slice)
        result.chunks[i] = {std::vector<Draw>(chunk.outputs)};
    }
    tokens += chunk.end_position() -
              (chunk.cache.states.empty() ? chunk.first_position : chunk.cache.states.front().position);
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

ChunkResult Simulation::Sample(const SampleRequest& request, std::span<const std::uint64_t> contexts) {
  ChunkResult result;
  for (const std::uint64_t context : contexts) result.draws.push_back({NextToken(context)});
  const int accepted = Accepted(request.draft, result.draws);
  // No mask is known for a draw after the request's end.
  for (int i = 0; i <= accepted && !request.allowed.empty() && !request.allowed.at(i).empty(); ++i)
    Require(request.allowed[i] == Only(NextToken(contexts[i])), "a sample has its own mask");
  std::uint64_t context = contexts[accepted];
  for (int i = 0; i < request.mtp_drafts; ++i, ++tally_.mtp_drafts) {
    context = Extend(context, NextToken(context));
    result.mtp_draft.push_back({Below(4) == 0 ? Below(kVocabulary) : NextToken(context), -0.1F});
  }
  return result;
}

Simulation::KvEntry& Simulation::Paged(Worker& worker, const Chunk& chunk, int group, int block,
                                       int position) {
  const PageTable& table = chunk.cache.tables.at(group);
  const int index =
      (position / kPageTokens - table.first_page) * config_.steps.layout.cache.groups[group].blocks + block;
  const bool is_there = index >= 0 && index < Count(table.blocks);
  Require(is_there, "a table has every page that its chunk reads");
  return worker.cache.at(is_there ? table.blocks[index] * kPageTokens + position % kPageTokens : 0);
}

void Simulation::LookAhead(Worker& worker, const Chunk& chunk, int mtp_drafts) {
  for (int position = chunk.end_position(); position < chunk.end_position() + mtp_drafts - 1; ++position) {
    for (int group = 0; group < Count(chunk.cache.tables); ++group)
      Paged(worker, chunk, group, 0, position) = {};
    if (chunk.cache.states.empty()) continue;
    const StateSlot& slot = chunk.cache.states.end()[bug_ == Bug::kLookaheadInPlace ? -2 : -1];
    worker.cache.at(slot.blocks.front() * kPageTokens) = {};
  }
}

std::vector<std::uint64_t> Simulation::ComputeChunk(Worker& worker, const Chunk& chunk) {
  const std::vector<CacheGroup>& groups = config_.steps.layout.cache.groups;
  const std::vector<StateSlot>& states = chunk.cache.states;
  const int first = chunk.first_position;
  const auto in_prompt_form = [&](int position) {
    return config_.steps.prefix_caching == PrefixCaching::kPrompts && position < chunk.prompt_len;
  };
  const auto paged = [&](int group, int block, int position) -> KvEntry& {
    return Paged(worker, chunk, group, block, position);
  };
  const auto state = [&](const StateSlot& slot, int block) -> KvEntry& {
    return worker.cache.at(slot.blocks.at(block) * kPageTokens);
  };
  const auto state_after = [&](int position, std::uint64_t context, int block) {
    return KvEntry{kNoToken, context, in_prompt_form(position), -1 - block};
  };
  const int input_blocks = config_.steps.layout.cache.draft_blocks;
  const auto input = [&](const std::vector<std::int32_t>& pages, int page, int block) -> KvEntry& {
    return worker.cache.at(pages.at(page * input_blocks + block) * kPageTokens);
  };

  // Whatever each group has kept of the earlier positions must lead to the same context.
  std::uint64_t context = 0;
  if (first > 0 && !states.empty()) context = state(states.front(), 0).context;
  if (first > 0 && states.empty())
    context = Extend(paged(0, 0, first - 1).context, paged(0, 0, first - 1).token);
  for (int block = 0; first > 0 && !states.empty() && block < groups.back().blocks; ++block)
    Require(state(states.front(), block) == state_after(states.front().position - 1, context, block),
            "a state is read as it was written");
  const int replayed = states.empty() ? 0 : first - states.front().position;
  for (int i = 0; i < replayed; ++i, ++tally_.replayed_inputs) {
    const TokenId token = input(chunk.cache.replayed_inputs, i, 0).token;
    for (int block = 0; block < input_blocks; ++block) {
      Require(input(chunk.cache.replayed_inputs, i, block) == KvEntry{token, context, false, -8 - block},
              "a draft's inputs are read as they were written");
    }
    context = Extend(context, token);
  }
  for (int group = 0; group < Count(chunk.cache.tables); ++group) {
    const int window = groups[group].window + (bug_ == Bug::kWindowTooWide ? 1 : 0);
    tally_.passed_window_pages += chunk.cache.tables[group].first_page;
    for (int block = 0; block < groups[group].blocks; ++block) {
      std::uint64_t after = context;
      for (int position = first - 1;
           position >= 0 && (groups[group].window == 0 || position > first - window); --position) {
        const KvEntry& entry = paged(group, block, position);
        Require(Extend(entry.context, entry.token) == after &&
                    entry.prompt_form == in_prompt_form(position) && entry.part == 8 * group + block,
                "a position is read as the request itself would have computed it");
        after = entry.context;
      }
    }
  }

  std::vector<std::uint64_t> contexts;
  for (int position = first; position < chunk.end_position(); ++position) {
    const TokenId token = chunk.tokens[position - first];
    for (int group = 0; group < Count(chunk.cache.tables); ++group) {
      for (int block = 0; block < groups[group].blocks; ++block)
        paged(group, block, position) = {token, context, in_prompt_form(position), 8 * group + block};
    }
    const int in_draft = position - (chunk.end_position() - chunk.drafts);
    for (int block = 0; in_draft >= 0 && block < input_blocks; ++block) {
      input(chunk.cache.draft_inputs, in_draft, block) = {token, context, false, -8 - block};
    }
    context = contexts.emplace_back(Extend(context, token));
    const auto slot = std::ranges::find(states, position + 1, &StateSlot::position);
    for (int block = 0; slot != states.end() && block < groups.back().blocks; ++block) {
      state(*slot, block) = state_after(position, context, block);
      if (bug_ == Bug::kStateInPlace) state(states.front(), block) = state(*slot, block);
    }
  }
  return contexts;
}

// Together, the ranks check that every row goes to a member that has the shard, and that they agree on which.
void Simulation::CheckRoutes(int rank, const Worker& worker) {
  const int layer = worker.role.stage;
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
