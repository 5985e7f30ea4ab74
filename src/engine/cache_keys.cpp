#include "engine/cache_keys.h"

#include <fmt/format.h>

#include "base/host.h"
#include "base/random.h"
#include "engine/messages.h"

namespace moiety {
namespace {

// Returns the options that decide how a matrix is packed.
std::string PackingTerms(const ModelSource& source, std::string_view kernels) {
  // The binding stops compiling when there is a new option. `fp8_cache` changes no matrix, since the cache's
  // scales are read at every start.
  const auto& [precision, quantization, fp8_cache, fp8_activations] = source.weights;
  return fmt::format("{} {} {} {} {}", static_cast<int>(precision), quantization ? Name(*quantization) : "",
                     fp8_activations, source.dummy, kernels);
}

}  // namespace

std::filesystem::path WeightCacheFolder(const ModelSource& source, std::string_view kernels) {
  const std::filesystem::path model =
      (std::filesystem::path(source.path) / "").lexically_normal().parent_path();
  return std::filesystem::path(source.weight_cache_dir) /
         fmt::format("moiety-weights-{}-{:016x}", model.filename().string().substr(0, 64),
                     Digest(model.string() + PackingTerms(source, kernels)));
}

std::uint64_t WeightCacheKey(const ModelSource& source, std::string_view kernels, std::uint64_t checkpoint) {
  return Digest(fmt::format("{} {} {}", PackingTerms(source, kernels), checkpoint, BuildIdentity()));
}

std::string DenseWeightsName(const ModelSource& source, Range layers, Split split) {
  return fmt::format("layers-{}-to-{}{}{}{}-slice-{}-of-{}", layers.first, layers.end() - 1,
                     source.layers ? fmt::format("-of-{}", *source.layers) : "",
                     source.has_mtp_head ? "-mtp" : "", source.unties_head ? "-untied" : "", split.part,
                     split.parts);
}

// Starts from all that a worker is told, and takes away what cannot change a bit.
std::string KvCacheTerms(ModelSource source, Layout layout) {
  source.path.clear();
  source.weight_cache_dir.clear();
  source.expert_memory.reset();
  layout.limits = {};
  layout.cache.blocks = 0;
  return Encode(Welcome{std::move(source)}) + Encode(Setup{.layout = std::move(layout)});
}

}  // namespace moiety
