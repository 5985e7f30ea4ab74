#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "engine/layout.h"

// The names and keys of what is cached on disk. A key covers all that decides the cached bytes.

namespace moiety {

// Returns the folder, within `weight_cache_dir`, of a model's weights as these kernels pack them. Its name
// leaves out the checkpoint's identity and the build, so that new weights take the place of outdated ones.
std::filesystem::path WeightCacheFolder(const ModelSource& source, std::string_view kernels);

// Returns the key of the weights in that folder. `checkpoint` is Checkpoint::Identity.
std::uint64_t WeightCacheKey(const ModelSource& source, std::string_view kernels, std::uint64_t checkpoint);

// Returns the name there of a rank's weights, apart from its routed experts.
std::string DenseWeightsName(const ModelSource& source, Range layers, Split split);

// Returns a text that is equal for engines whose KV caches have the same bytes for the same tokens, given the
// same checkpoint, builds and kernels.
std::string KvCacheTerms(ModelSource source, Layout layout);

}  // namespace moiety
