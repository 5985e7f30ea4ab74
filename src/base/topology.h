#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "base/core.h"

struct hwloc_topology;

// NUMA topology and pinning, through hwloc.

namespace moiety {

// The NUMA nodes and the cores that a rank runs on.
struct Affinity {
  std::vector<int> nodes;   // NUMA nodes, by the system's numbers.
  std::vector<Core> cores;  // The rank's share of their cores. Empty if there are more ranks than cores.

  int threads() const { return std::max(1, static_cast<int>(cores.size())); }
};

// The NUMA nodes and cores that this process is allowed to use.
class Topology {
 public:
  Topology();
  // Builds a synthetic topology from hwloc's notation, such as "node:2 core:8 pu:2".
  explicit Topology(const std::string& synthetic);

  // Returns the number of NUMA nodes that have cores.
  int nodes() const;
  // Returns the list of allowed CPUs as text, which is equal for processes of a host that may use the same
  // cores.
  std::string Cores() const;

  // Assigns NUMA nodes to ranks. With more ranks than nodes, neighbouring ranks share a node. With fewer, a
  // rank spans several.
  std::vector<Affinity> Spread(int ranks) const;

  // Binds this process's threads, and the memory that the calling thread and its later children touch.
  // Returns false if the system refuses.
  bool Pin(const Affinity& affinity) const;

 private:
  std::shared_ptr<hwloc_topology> topology_;
};

}  // namespace moiety
