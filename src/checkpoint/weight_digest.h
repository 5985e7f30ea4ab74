#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace moiety {

// The checksum of one matrix or vector as it was loaded, before any quantisation at load. It covers only the
// slice that was loaded.
struct WeightDigest {
  std::string tensor;  // Several names, if their matrices were stacked.
  std::uint64_t checksum = 0;
  bool is_whole = false;  // The slice is all of the tensor, so other tensor slices may have loaded it too.
};

// The digests of a part of a model, in the order of loading. Equal weights give equal checksums, on any host
// and with any number of threads.
using WeightDigests = std::vector<WeightDigest>;

}  // namespace moiety
