#include "engine/worker_probe.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "base/error.h"

namespace moiety {
namespace {

// The ratio by which equal machines' measured speeds may differ. Such machines should still get equal shares.
constexpr double kNoise = 1.3;

// Makes the workers of a host adjacent, so that they share tensor groups and experts' slices. Hosts are in
// the launcher's order, else in the order of their names, with "node-9" before "node-10".
void SortByHost(std::vector<WorkerHandle*>& workers) {
  std::map<std::string, int> first_of_host;
  for (const WorkerHandle* worker : workers) {
    int& first = first_of_host.try_emplace(worker->offer.host, worker->offer.launcher_rank).first->second;
    first = std::min(first, worker->offer.launcher_rank);
  }
  std::ranges::stable_sort(workers, {}, [&](const WorkerHandle* worker) {
    const Offer& offer = worker->offer;
    return std::tuple(offer.expert_only, first_of_host[offer.host], offer.host_name.size(), offer.host_name,
                      offer.host, offer.launcher_rank);
  });
}

}  // namespace

int WorkerProbe::Number(std::map<std::string, int>& numbers, const std::string& name) {
  return numbers.try_emplace(name, Count(numbers)).first->second;
}

std::string WorkerProbe::AssignFirstWorkers() {
  std::vector<WorkerHandle*> waiting;
  for (WorkerHandle& worker : cluster_.workers()) {
    if (!worker.rank && worker.stage == WorkerHandle::Stage::kOffered) waiting.push_back(&worker);
  }
  const std::span slots = std::span(plan_.roles).subspan(plan_.local_ranks);
  const auto attending = static_cast<int>(std::ranges::count_if(slots, &Role::attends));
  const auto able = static_cast<int>(
      std::ranges::count(waiting, false, [](WorkerHandle* w) { return w->offer.expert_only; }));
  if (able < attending || waiting.size() < slots.size()) {
    const int present = std::min(Count(waiting), able + Count(slots) - attending);
    return fmt::format("{} of {} workers have come to {}{}", present, slots.size(), cluster_.endpoint(),
                       present < Count(waiting) ? ", not counting expert-only ones that have no place" : "");
  }
  // The attention ranks come first, and so do the workers that can run attention.
  SortByHost(waiting);
  std::rotate(waiting.begin() + attending, waiting.begin() + able, waiting.end());
  for (int i = 0; i < Count(slots); ++i) cluster_.Assign(*waiting[i], plan_.local_ranks + i);
  return "";
}

void WorkerProbe::Probe(std::span<WorkerHandle* const> workers, FunctionRef<Role(int rank)> role_of) {
  for (WorkerHandle* worker : workers) {
    const int rank = worker->rank.value_or(0);
    const bool uses_gpu = plan_.UsesGpu(role_of(rank));
    // GPU ranks need cores only to load, so they take none from the CPU ranks.
    Split cores{0, 0};
    std::vector<Split> taken_cores;
    std::set<int> taken_indices;
    for (const WorkerHandle& other : cluster_.workers()) {
      if (!other.rank || plan_.UsesGpu(role_of(*other.rank)) != uses_gpu) continue;
      const bool are_local = worker->process && other.process;
      if (!are_local && other.offer.machine != worker->offer.machine) continue;
      if (other.local_gpu_index) taken_indices.insert(*other.local_gpu_index);
      if (!are_local && other.offer.cores != worker->offer.cores) continue;
      ++cores.parts;
      if (*other.rank < rank) ++cores.part;
      if (other.cores) taken_cores.push_back(*other.cores);
    }
    // Running workers keep their cores. If a newcomer changes the number of parts, its share overlaps theirs.
    const bool owns_cores = !uses_gpu && std::ranges::all_of(taken_cores, [&](Split taken) {
      return taken.parts == cores.parts && taken.part != cores.part;
    });
    int local_gpu_index = 0;
    while (taken_indices.contains(local_gpu_index)) ++local_gpu_index;
    moiety::Probe probe{cores, plan_.options.threads, /*measures_speed=*/plan_.listens,
                        uses_gpu ? std::optional(local_gpu_index) : std::nullopt, owns_cores};
    if (worker->process) probe = local_probes_.try_emplace(rank, probe).first->second;
    worker->cores = probe.cores;
    worker->local_gpu_index = probe.local_gpu_index;
    worker->stage = WorkerHandle::Stage::kProbing;
    cluster_.Send(*worker, probe);
  }
}

std::vector<Resources> WorkerProbe::ResourcesOf(std::span<WorkerHandle* const> workers) {
  // Speeds only serve to divide the experts. GPUs are all of one kind, so only CPUs are compared.
  std::vector<double> speeds;
  for (const WorkerHandle* worker : workers) {
    if (worker->probed.gpu.empty()) speeds.push_back(worker->probed.speed);
  }
  std::ranges::sort(speeds);
  if (usual_speed_ == 0 && !speeds.empty()) usual_speed_ = speeds[speeds.size() / 2];

  std::map<std::string, std::int64_t> free_memory;
  for (const WorkerHandle* worker : workers) {
    const std::int64_t seen =
        worker->probed.gpu.empty() ? worker->offer.free_memory : worker->probed.free_gpu_memory;
    std::int64_t& least = free_memory.try_emplace(worker->Memory(), seen).first->second;
    least = std::min(least, seen);
  }
  std::map<std::string, int> pools;
  std::vector<Resources> resources;
  for (const WorkerHandle* worker : workers) {
    const Offer& offer = worker->offer;
    const double speed = worker->probed.gpu.empty() ? worker->probed.speed / usual_speed_ : 1;
    const std::int64_t free = free_memory[worker->Memory()];
    resources.push_back(
        {.host = Number(hosts_, offer.host),
         .memory_pool = Number(pools, offer.memory_limit ? worker->client.name : worker->Memory()),
         .memory = std::min(offer.memory_limit.value_or(free), free),
         .speed = speed < kNoise && speed > 1 / kNoise ? 1 : speed});
  }
  return resources;
}

WorkerProbe::Room WorkerProbe::RoomOf(const WorkerHandle& worker, const Resources& resources,
                                      std::span<const RankSlot> slots, int blocks) const {
  // Workers that share this memory and are not up yet have seen the same free bytes.
  const auto sharers = std::ranges::count_if(cluster_.Assigned(), [&](const WorkerHandle* other) {
    const bool nearby = other->probed.gpu == worker.probed.gpu &&
                        ((worker.process && other->process) || other->offer.machine == worker.offer.machine);
    const bool is_up = slots[other->rank.value_or(0)].state == RankSlot::State::kUp;
    return other == &worker || (nearby && !worker.offer.memory_limit && !is_up);
  });
  const Role& role = slots[worker.rank.value_or(0)].role;
  const RoleBytes bytes = plan_.BytesOf(role);
  const std::int64_t cache = blocks * bytes.block;
  return {plan_.ExpertRoom(role, (resources.memory - cache) / sharers - bytes.weights - bytes.working),
          fmt::format("has {} of memory{}, but needs {} {}", FormatBytes(resources.memory),
                      sharers > 1 ? fmt::format(" with {} others", sharers - 1) : "",
                      FormatBytes(bytes.weights + bytes.working + cache),
                      plan_.source.expert_memory ? "beside expert_memory_bytes" : "before any expert")};
}

}  // namespace moiety
