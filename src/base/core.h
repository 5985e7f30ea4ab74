#pragma once

#include <vector>

namespace moiety {

// A physical core.
struct Core {
  std::vector<int> cpus;  // Its hardware threads, by the system's numbers.
  int cache = 0;          // Equal for the cores that share an L3.
};

}  // namespace moiety
