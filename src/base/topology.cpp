#include "base/topology.h"

#include <hwloc.h>

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"

namespace moiety {
namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Bitmap EmptyBitmap() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

std::shared_ptr<hwloc_topology> Load(const std::string& synthetic) {
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) Fail("cannot start hwloc");
  std::shared_ptr<hwloc_topology> owner(topology, hwloc_topology_destroy);
  // The flags leave out the cores that taskset or numactl have excluded.
  const int status = synthetic.empty()
                         ? hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_IS_THISSYSTEM |
                                                                  HWLOC_TOPOLOGY_FLAG_RESTRICT_TO_CPUBINDING)
                         : hwloc_topology_set_synthetic(topology, synthetic.c_str());
  if (status != 0 || hwloc_topology_load(topology) != 0) Fail("cannot read this host's topology");
  return owner;
}

// Returns the NUMA nodes, without those that are only memory (CXL, or HBM beside a DRAM node with the same
// cores).
std::vector<hwloc_obj_t> NodesWithCores(hwloc_topology_t topology) {
  std::vector<hwloc_obj_t> nodes;
  const Bitmap covered = EmptyBitmap();
  for (hwloc_obj_t node = hwloc_get_obj_by_type(topology, HWLOC_OBJ_NUMANODE, 0); node != nullptr;
       node = node->next_cousin) {
    if (hwloc_bitmap_isincluded(node->cpuset, covered.get()) != 0) continue;
    hwloc_bitmap_or(covered.get(), covered.get(), node->cpuset);
    nodes.push_back(node);
  }
  return nodes;
}

// Returns a node's cores. Where the system reports none, each hardware thread counts as one.
std::vector<Core> CoresOf(hwloc_topology_t topology, hwloc_obj_t node) {
  const int depth = hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE);
  std::vector<Core> cores;
  for (hwloc_obj_t found = nullptr; (found = hwloc_get_next_obj_inside_cpuset_by_depth(
                                         topology, node->cpuset, depth, found)) != nullptr;) {
    const hwloc_obj* cache = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_L3CACHE, found);
    Core& core = cores.emplace_back(Core{.cache = hwloc_bitmap_first((cache ? cache : node)->cpuset)});
    for (int cpu = -1; (cpu = hwloc_bitmap_next(found->cpuset, cpu)) >= 0;) core.cpus.push_back(cpu);
  }
  return cores;
}

}  // namespace

Topology::Topology() : topology_(Load("")) {}
Topology::Topology(const std::string& synthetic) : topology_(Load(synthetic)) {}

int Topology::nodes() const { return Count(NodesWithCores(topology_.get())); }

std::string Topology::Cores() const {
  const hwloc_const_cpuset_t cpus = hwloc_topology_get_topology_cpuset(topology_.get());
  std::string list(hwloc_bitmap_list_snprintf(nullptr, 0, cpus), '\0');
  hwloc_bitmap_list_snprintf(list.data(), list.size() + 1, cpus);
  return list;
}

std::vector<Affinity> Topology::Spread(int ranks) const {
  const std::vector<hwloc_obj_t> nodes = NodesWithCores(topology_.get());
  const auto first_node = [&](int rank) { return rank * Count(nodes) / ranks; };
  std::vector<int> sharers(nodes.size());
  for (int rank = 0; rank < ranks; ++rank) ++sharers[first_node(rank)];

  std::vector<Affinity> affinities(ranks);
  for (int rank = 0, place = 0; rank < ranks; ++rank) {
    const int first = first_node(rank);
    std::vector<Core> cores;
    for (int node = first; node < std::max(first + 1, first_node(rank + 1)); ++node) {
      affinities[rank].nodes.push_back(static_cast<int>(nodes[node]->os_index));
      std::ranges::move(CoresOf(topology_.get(), nodes[node]), back_inserter(cores));
    }
    const int share = Count(cores) / sharers[first];
    affinities[rank].cores.assign(cores.begin() + place * share, cores.begin() + (place + 1) * share);
    place = (place + 1) % sharers[first];
  }
  return affinities;
}

bool Topology::Pin(const Affinity& affinity) const {
  hwloc_topology_t topology = topology_.get();
  if (hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE) == 1) return true;

  const Bitmap nodes = EmptyBitmap();
  const Bitmap cpus = EmptyBitmap();
  for (const int node : affinity.nodes) hwloc_bitmap_set(nodes.get(), node);
  hwloc_cpuset_from_nodeset(topology, cpus.get(), nodes.get());
  // Without HWLOC_MEMBIND_STRICT a full node spills to its neighbours instead of failing.
  const auto policy = affinity.nodes.size() == 1 ? HWLOC_MEMBIND_BIND : HWLOC_MEMBIND_INTERLEAVE;
  return hwloc_set_cpubind(topology, cpus.get(), HWLOC_CPUBIND_PROCESS) == 0 &&
         hwloc_set_membind(topology, nodes.get(), policy, HWLOC_MEMBIND_BYNODESET) == 0;
}

}  // namespace moiety
