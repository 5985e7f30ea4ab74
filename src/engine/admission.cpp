#include "engine/admission.h"

#include <fmt/core.h>

#include <algorithm>
#include <tuple>

namespace moiety {
namespace {

using Worker = Cluster::Worker;

// Equal machines measure this far apart, and should still get equal shares.
constexpr double kNoise = 1.3;

// Workers of a host become neighbours, and so share tensor groups and experts' slices. Hosts are in the
// launcher's order, else in that of their names, with "node-9" before "node-10".
void SortByHost(std::vector<Worker*>& workers) {
  std::map<std::string, int> first_of_host;
  for (const Worker* worker : workers) {
    int& first = first_of_host.try_emplace(worker->offer.host, worker->offer.launcher_rank).first->second;
    first = std::min(first, worker->offer.launcher_rank);
  }
  std::ranges::stable_sort(workers, {}, [&](const Worker* worker) {
    const Offer& offer = worker->offer;
    return std::tuple(offer.expert_only, first_of_host[offer.host], offer.host_name.size(), offer.host_name,
                      offer.host, offer.launcher_rank);
  });
}

}  // namespace

int Admission::Number(std::map<std::string, int>& numbers, const std::string& name) {
  return numbers.try_emplace(name, Count(numbers)).first->second;
}

std::string Admission::SeatFirstWorkers() {
  std::vector<Worker*> waiting;
  for (Worker& worker : cluster_.workers()) {
    if (!worker.rank && worker.stage == Worker::Stage::kOffered) waiting.push_back(&worker);
  }
  const std::span seats = std::span(blueprint_.roles).subspan(blueprint_.local_ranks);
  const auto attending = static_cast<int>(std::ranges::count_if(seats, &Role::attends));
  const auto able =
      static_cast<int>(std::ranges::count(waiting, false, [](Worker* w) { return w->offer.expert_only; }));
  if (able < attending || waiting.size() < seats.size()) {
    const int present = std::min(Count(waiting), able + Count(seats) - attending);
    return fmt::format("{} of {} workers have come to {}{}", present, seats.size(), cluster_.endpoint(),
                       present < Count(waiting) ? ", not counting expert-only ones that have no place" : "");
  }
  // The seats that attend are the first, as are the workers that can.
  SortByHost(waiting);
  std::rotate(waiting.begin() + attending, waiting.begin() + able, waiting.end());
  for (int i = 0; i < Count(seats); ++i) cluster_.Seat(*waiting[i], blueprint_.local_ranks + i);
  return "";
}

void Admission::Probe(std::span<Worker* const> workers) {
  for (Worker* worker : workers) {
    Split cores{0, 0};
    for (const Worker& other : cluster_.workers()) {
      const bool shares =
          (worker->process && other.process) ||
          (other.offer.machine == worker->offer.machine && other.offer.cores == worker->offer.cores);
      if (!other.rank || !shares) continue;
      ++cores.parts;
      if (other.rank < worker->rank) ++cores.part;
    }
    if (worker->process) cores = local_cores_.try_emplace(worker->rank.value_or(0), cores).first->second;
    worker->stage = Worker::Stage::kProbing;
    cluster_.Send(*worker,
                  moiety::Probe{cores, blueprint_.options.threads, /*measures_speed=*/blueprint_.listens});
  }
}

std::vector<Resources> Admission::ResourcesOf(std::span<Worker* const> workers) {
  if (usual_speed_ == 0) {
    std::vector<double> speeds;
    for (const Worker* worker : workers) speeds.push_back(worker->probed.speed);
    std::ranges::sort(speeds);
    usual_speed_ = speeds[speeds.size() / 2];
  }
  std::map<std::string, std::int64_t> free_memory;
  for (const Worker* worker : workers) {
    const Offer& offer = worker->offer;
    std::int64_t& least = free_memory.try_emplace(offer.machine, offer.free_memory).first->second;
    least = std::min(least, offer.free_memory);
  }
  std::map<std::string, int> pools;
  std::vector<Resources> resources;
  for (const Worker* worker : workers) {
    const Offer& offer = worker->offer;
    const double speed = worker->probed.speed / usual_speed_;
    resources.push_back(
        {.host = Number(hosts_, offer.host),
         .memory_pool = Number(pools, offer.memory_limit ? worker->client.name : offer.machine),
         .memory = std::min(offer.memory_limit.value_or(offer.free_memory), free_memory[offer.machine]),
         .speed = speed < kNoise && speed > 1 / kNoise ? 1 : speed});
  }
  return resources;
}

}  // namespace moiety
