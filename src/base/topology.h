#pragma once

#include <memory>
#include <string>
#include <vector>

struct hwloc_topology;

namespace moiety {

// Where a rank runs.
struct Affinity {
  std::vector<int> nodes;  // NUMA nodes, by the system's numbers.
  int cores = 1;           // The rank's share of their physical cores.
};

// The NUMA nodes and cores that this process is allowed to use.
class Topology {
 public:
  Topology();
  // An imaginary machine in hwloc's notation, such as "node:2 core:8 pu:2".
  explicit Topology(const std::string& synthetic);

  // The nodes that have cores.
  int nodes() const;
  // Equal for processes of a host that may use the same cores.
  std::string Cores() const;

  // With more ranks than nodes, neighbours share a node. With fewer, a rank spans several.
  std::vector<Affinity> Spread(int ranks) const;

  // Binds this process's threads, and the memory that the calling thread and its later children touch.
  // Returns false if the system refuses.
  bool Pin(const Affinity& affinity) const;

 private:
  std::shared_ptr<hwloc_topology> topology_;
};

}  // namespace moiety
