#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "engine/messages.h"

namespace moiety {

// The checksums of each part of the model as it was first loaded: an expert shard, or a role's other weights.
// Every later load of a part, by any rank, must match them, so that the weights never change under a running
// engine.
class WeightLedger {
 public:
  // Records the parts that are new. Returns the load's first mismatch, or an empty string if it has none.
  std::string Check(int rank, const Role& role, const Loaded& loaded);
  std::string Check(int rank, const ShardDigests& shards);

 private:
  // The first load of a part.
  struct Entry {
    int rank = 0;
    std::vector<std::uint64_t> checksums;
  };

  template <class Part>
  static std::string CheckPart(std::map<Part, Entry>& entries, const Part& part, int rank,
                               const WeightDigests& digests);

  std::map<std::pair<int, int>, Entry> roles_;  // By stage and tensor slice.
  std::map<ExpertShard, Entry> shards_;
  // What tensor slices do not split, such as norms and routers. By stage and name.
  std::map<std::pair<int, std::string>, Entry> whole_tensors_;
};

}  // namespace moiety
