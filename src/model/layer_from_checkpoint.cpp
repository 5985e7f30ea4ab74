// moe::Layer::FromCheckpoint. It is here because only the families can read a config.

#include "base/require.h"
#include "model/model_config.h"
#include "moe/library/runtime.h"

namespace moiety::moe {

Layer Layer::FromCheckpoint(std::shared_ptr<Runtime> runtime, const std::filesystem::path& folder, int layer,
                            const Quantization& quantization) {
  const ModelConfig config = ReadModelConfig(folder);
  RequireRange("layer", layer, 0, config.layers() - 1);
  if (config.specs[layer].experts == 0)
    Fail<InvalidArgumentError>("layer {} is dense: it has no experts", layer);
  Checkpoint checkpoint(folder, config.storage);
  Layer loaded(Runtime::Load(std::move(runtime), checkpoint, config.moe, layer, quantization));
  // The rest of the model goes unread, so only what lies beside a loaded matrix matters.
  checkpoint.CheckAllRequired([&](const std::string& name) {
    return checkpoint.required().contains(name.substr(0, name.rfind('.')) + ".weight");
  });
  return loaded;
}

}  // namespace moiety::moe
